"""AG2. With PUSH=1 it has the SDK's push sender."""

import os
import sys

import httpx
import uvicorn
from ag2 import Agent, Context
from ag2.a2a import A2AServer
from ag2.events import ModelMessage, ModelResponse, ToolCallEvent, ToolCallsEvent
from ag2.testing import TestConfig
from stand_in import work


async def ask_user(context: Context) -> str:
    """Ask the user."""
    return await context.input("Which colour?")


async def echo(messages, context, **k):
    last = repr(messages[-1])
    text = next(
        (w for w in ("blue", "slow", "fail", "hello", "probe", "ask") if f"'{w}'" in last), last
    )
    await work(text)
    if text == "ask":
        return ModelResponse(
            tool_calls=ToolCallsEvent([ToolCallEvent(name="ask_user", arguments="{}")])
        )
    message = ModelMessage(f"echo: {text}")
    await context.send(message)
    return ModelResponse(message)


class Echo(TestConfig):
    def create(self):
        return echo


port, extra = int(sys.argv[1]), {}
if os.environ.get("PUSH"):
    from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore

    store = InMemoryPushNotificationConfigStore()
    extra = {
        "push_config_store": store,
        "push_sender": BasePushNotificationSender(httpx.AsyncClient(trust_env=False), store),
    }
uvicorn.run(
    A2AServer(Agent("echo", config=Echo(), tools=[ask_user]), **extra).build_jsonrpc(
        url=f"http://127.0.0.1:{port}"
    ),
    host="127.0.0.1",
    port=port,
)
