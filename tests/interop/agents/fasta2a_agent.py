"""Pydantic AI behind fasta2a."""

import sys

import uvicorn
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from stand_in import work


async def think(messages):
    text = messages[-1].parts[-1].content
    await work(text)
    return text


async def whole(messages, info):
    return ModelResponse(parts=[TextPart(f"echo: {await think(messages)}")])


async def stream(messages, info):
    text = await think(messages)
    yield "echo: "
    yield text


port = int(sys.argv[1])
uvicorn.run(
    agent_to_a2a(
        Agent(FunctionModel(whole, stream_function=stream)), url=f"http://127.0.0.1:{port}"
    ),
    host="127.0.0.1",
    port=port,
)
