"""AG2. With PUSH=1 it has the SDK's push sender."""

import os
import sys

import httpx
import uvicorn
from ag2 import Agent
from ag2.a2a import A2AServer
from ag2.events import ModelMessage, ModelResponse
from ag2.testing import TestConfig
from stand_in import work


async def echo(messages, context, **options):
    text = next(word for word in ("hello", "slow", "fail") if repr(word) in repr(messages[-1]))
    await work(text)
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
    A2AServer(Agent("echo", config=Echo()), **extra).build_jsonrpc(url=f"http://127.0.0.1:{port}"),
    host="127.0.0.1",
    port=port,
)
