"""Google ADK."""

import sys

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.tools import LongRunningFunctionTool
from google.genai import types
from stand_in import work


def ask_user(question: str):
    """Ask the user."""


class Echo(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        text = last.text or str(last.function_response and last.function_response.response)
        await work(text)
        part = (
            types.Part.from_function_call(name="ask_user", args={"question": "Which colour?"})
            if text == "ask"
            else types.Part(text=f"echo: {text}")
        )
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


port = int(sys.argv[1])
agent = LlmAgent(name="echo", model=Echo(model="echo"), tools=[LongRunningFunctionTool(ask_user)])
uvicorn.run(to_a2a(agent, host="127.0.0.1", port=port), host="127.0.0.1", port=port)
