"""A client whose requests are answered by functions."""

import json
from contextlib import aclosing

import httpx

from receiver import Receiver
from receiver.client.client import Client
from receiver.client.messages import user_message
from receiver.client.model import Call
from receiver.settings import Settings, Source
from receiver.util.clock import Clock
from tests.support import snapshot

HOST = "http://127.0.0.1"
URL = f"{HOST}/a2a"
OTHER = "http://127.0.0.2:9000"
WELL_KNOWN = "/.well-known/agent-card.json"


def card(url=URL, binding="JSONRPC", version="1.0", **fields):
    interface = {"url": url, "protocolBinding": binding, "protocolVersion": version}
    return {"supportedInterfaces": [interface], **fields}


def result(value):
    return httpx.Response(200, json={"jsonrpc": "2.0", "id": 1, "result": value})


def error(code, message="no", status=200):
    return httpx.Response(status, json={"error": {"code": code, "message": message}})


def working(call):
    return result(snapshot(call.params.get("id", "t"), "working"))


async def send(client, text="go", message=None, **fields):
    message = user_message("0" * 32, text, **message or {})
    async with client.open(Call(verb="send", message=message, **fields)) as answer:
        return answer.first


async def get(client, task_id="t", **fields):
    return await client.fetch_task(Call(verb="get", task_id=task_id, **fields))


class Server:
    """`pages` answers requests by their URL, and `answer` the other JSON-RPC calls.

    It is also the memory of its clients.
    """

    def __init__(self):
        self.pages, self.answer = {}, working
        self.requests = []
        self.stored = None
        self.clock = Clock()

    @property
    def posts(self):
        return [each for each in self.requests if each.method == "POST"]

    @property
    def last(self):
        return self.requests[-1]

    def always(self, response):
        self.answer = lambda _: response

    def serve_card(self, card, at=URL + WELL_KNOWN):
        self.pages[at] = lambda _: httpx.Response(200, json=card)

    def client(self, url=URL, *, mock=True, source=None, **settings):
        settings = Settings(sources={"default": Source(agent=url, **source or {})}, **settings)
        transport = httpx.MockTransport(self._handle) if mock else None
        return aclosing(Client(settings, "default", self.clock, self, transport))

    def _handle(self, request):
        body = json.loads(request.content) if request.content.startswith(b"{") else {}
        request.name, request.params = body.get("method"), body.get("params", body)
        self.requests.append(request)
        if page := self.pages.get(str(request.url.copy_with(query=None))):
            return page(request)
        return self.answer(request) if request.name else httpx.Response(404)

    async def load(self):
        return self.stored

    async def save(self, profile, encoded):
        self.stored = encoded


def app_for(folder, url, source=""):
    """A receiver in `folder` whose default source has this agent, and these further lines."""
    settings = f'ledger = "r.db"\nsend_wait = 0\n[sources.default]\nagent = "{url}"\n{source}'
    (folder / "receiver.toml").write_text(settings)
    return Receiver(config=folder / "receiver.toml")
