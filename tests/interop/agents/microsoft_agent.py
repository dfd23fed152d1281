"""Microsoft Agent Framework.

With STREAM=0 its executor does not stream, which is the framework's default. With PUSH=1 it has
the SDK's push sender.
"""

import os
import sys

import httpx
import uvicorn
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
)
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from agent_framework import (
    Agent,
    BaseChatClient,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    Message,
)
from agent_framework.a2a import A2AExecutor
from stand_in import work
from starlette.applications import Starlette


class Echo(BaseChatClient):
    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        text = messages[-1].text

        async def pieces():
            await work(text)
            for piece in ("echo: ", text):
                yield ChatResponseUpdate(role="assistant", contents=[Content.from_text(piece)])

        async def whole():
            await work(text)
            return ChatResponse(messages=[Message(role="assistant", contents=[f"echo: {text}"])])

        return self._build_response_stream(pieces()) if stream else whole()


port, push = int(sys.argv[1]), bool(os.environ.get("PUSH"))
card = AgentCard(
    name="Echo",
    description="Echoes.",
    version="1.0.0",
    default_input_modes=["text"],
    default_output_modes=["text"],
    capabilities=AgentCapabilities(streaming=True, push_notifications=push or None),
    supported_interfaces=[
        AgentInterface(url=f"http://127.0.0.1:{port}/", protocol_binding="JSONRPC")
    ],
    skills=[],
)
store = InMemoryPushNotificationConfigStore()
extra = (
    {
        "push_config_store": store,
        "push_sender": BasePushNotificationSender(httpx.AsyncClient(trust_env=False), store),
    }
    if push
    else {}
)
handler = DefaultRequestHandler(
    agent_executor=A2AExecutor(
        Agent(client=Echo(), name="echo"), stream=os.environ.get("STREAM") != "0"
    ),
    task_store=InMemoryTaskStore(),
    agent_card=card,
    **extra,
)
uvicorn.run(
    Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]),
    host="127.0.0.1",
    port=port,
)
