"""An agent on a2a-sdk 1.x, with both bindings and both versions, and a door that tests control."""

import asyncio
import json

import jwt
from a2a.auth.user import User
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.errors import InvalidParamsError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

SECRET = "the issuer's secret, of 32 bytes or more"


def bearer(subject, secret=SECRET, **claims):
    token = jwt.encode({"iss": "issuer", "sub": subject, **claims}, secret)
    return {"Authorization": f"Bearer {token}"}


class Named(User):
    is_authenticated = True
    user_name = ""

    def __init__(self, name):
        self.user_name = name


class Contexts(DefaultServerCallContextBuilder):
    def build_user(self, request):
        return Named(request.scope["who"])


class Agent(AgentExecutor):
    """The first word of a message chooses what it does."""

    def __init__(self, url):
        self.heard = []  # the texts that the executor was given
        self.requests = []  # (verb, scope)
        self.gate = asyncio.Event()
        self.faults = {}  # verb: statuses to answer with in turn. 502 and 504 come after the work
        self.lists = True
        self.bad_token_status = 401
        interfaces = [
            AgentInterface(url=url + path, protocol_binding=binding, protocol_version="1.0")
            for path, binding in (("/", "JSONRPC"), ("/rest", "HTTP+JSON"))
        ]
        card = AgentCard(
            name="Test",
            description="For tests",
            version="1",
            supported_interfaces=interfaces,
            capabilities=AgentCapabilities(streaming=True, extended_agent_card=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="s", name="s", description="s", tags=["s"])],
        )
        self.tasks = InMemoryTaskStore()
        self.handler = DefaultRequestHandler(self, self.tasks, card, extended_agent_card=card)
        options = {"context_builder": Contexts(), "enable_v0_3_compat": True}
        self.app = Starlette(
            routes=[
                *create_agent_card_routes(card),
                *create_jsonrpc_routes(self.handler, "/", **options),
                *create_rest_routes(self.handler, path_prefix="/rest", **options)[:-1],
                *create_rest_routes(self.handler, context_builder=Contexts())[-1:],  # tenants
            ]
        )

    async def execute(self, context, event_queue):
        self.heard.append(text := context.get_user_input())
        play = text.split(" ")[0]
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if play == "chat":
            await event_queue.enqueue_event(new_text_message("Hello."))
            return
        if play == "silent":
            await self.gate.wait()
        if play == "picky" and not self.gate.is_set():
            raise InvalidParamsError(message="Not that.")
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        await updater.start_work()
        if play == "ask":
            await updater.requires_input(updater.new_agent_message([new_text_part("Which?")]))
            return
        await updater.add_artifact([new_text_part("echo: ")], artifact_id="a")
        if play == "wait":
            await self.gate.wait()
        await updater.add_artifact([new_text_part(text)], artifact_id="a", append=True)
        if play == "crash":
            raise RuntimeError("the executor broke")
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    def calls(self, verb):
        return [scope for each, scope in self.requests if each == verb]

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]

        async def again():
            return unread.pop() if unread else await receive()

        async def drop(event):
            pass

        verb = _verb(request, unread[0]["body"])
        self.requests.append((verb, scope))
        scope = scope | {"who": request.headers.get("x-api-key", "")}
        if token := request.headers.get("authorization", "").removeprefix("Bearer "):
            try:
                scope["who"] = jwt.decode(token, SECRET, ["HS256"])["sub"]
            except jwt.InvalidTokenError:
                refusal = JSONResponse({"detail": "bad token"}, self.bad_token_status)
                return await refusal(scope, again, send)
        fault = self.faults[verb].pop(0) if self.faults.get(verb) else None
        if verb == "list" and not self.lists:
            fault = 501
        if fault in (502, 504):
            await self.app(scope, again, drop)
        await (Response(status_code=fault) if fault else self.app)(scope, again, send)


def _verb(request, body):
    try:
        name = json.loads(body)["method"]
    except (ValueError, LookupError, TypeError):
        name = request.url.path
    if "message" in name.lower():
        return "send"
    if name == "ListTasks" or name.endswith("/tasks"):
        return "list"
    return "get" if "task" in name.lower() else "other"
