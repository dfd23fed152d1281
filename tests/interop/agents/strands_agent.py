"""Strands Agents."""

import sys

from stand_in import work
from strands import Agent, tool
from strands.models import Model
from strands.multiagent.a2a import A2AServer


@tool(context=True)
def ask_user(tool_context) -> str:
    """Ask the user."""
    return tool_context.interrupt("colour", reason="Which colour?")


class Echo(Model):
    def update_config(self, **k):
        pass

    def get_config(self):
        return {}

    async def structured_output(self, *a, **k):
        yield {}

    async def stream(self, messages, *a, **k):
        last = messages[-1]["content"][0]
        text = last.get("text") or last["toolResult"]["content"][0]["text"]
        await work(text)
        yield {"messageStart": {"role": "assistant"}}
        if text == "ask":
            yield {
                "contentBlockStart": {"start": {"toolUse": {"name": "ask_user", "toolUseId": "t1"}}}
            }
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}}
        else:
            for piece in ("echo: ", text):
                yield {"contentBlockDelta": {"delta": {"text": piece}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if text == "ask" else "end_turn"}}


A2AServer(
    agent_factory=lambda _: Agent(
        model=Echo(), name="echo", description="Echoes.", tools=[ask_user], callback_handler=None
    ),
    port=int(sys.argv[1]),
).serve()
