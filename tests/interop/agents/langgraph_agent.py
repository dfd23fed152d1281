"""A LangGraph graph, which `langgraph dev` serves. It answers a send when the work is done."""

import json
import os
import sys
from pathlib import Path

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from stand_in import work


async def model(state):
    text = state["messages"][-1].text
    if text == "ask":
        text = interrupt("Which colour?")
    await work(text)
    return {"messages": [AIMessage(f"echo: {text}")]}


graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile()

if __name__ == "__main__":
    config = {"dependencies": [str(Path(__file__).parent)], "graphs": {"echo": f"{__file__}:graph"}}
    Path("langgraph.json").write_text(json.dumps(config))
    program = Path(sys.executable).with_name("langgraph")
    options = ["--no-browser", "--no-reload", "--allow-blocking", "--port", sys.argv[1]]
    os.execv(program, [program, "dev", *options])
