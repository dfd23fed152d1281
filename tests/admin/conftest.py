from contextlib import asynccontextmanager

import httpx
import pytest

from receiver import Receiver, Reject
from receiver.admin import create_app
from receiver.settings import Settings, Source
from tests.support import encode

ORIGIN = "http://127.0.0.1:8081"


class Admin(httpx.AsyncClient):
    """A client of the admin app, beside the components that the app shows."""

    def __init__(self, components):
        super().__init__(
            transport=httpx.ASGITransport(create_app(components.admin_context())), base_url=ORIGIN
        )
        self.components = components
        self.ledger = components.ledger

    async def push(self, *payloads, source="default", **options):
        for payload in payloads:
            await self.components.intake.receive(encode(payload), source=source, **options)
        await self.components.dispatcher.drain()

    async def page(self, path, **query):
        answer = await self.get(path, params=query or None, headers={"Accept": "text/html"})
        assert answer.status_code == 200, answer.text
        return answer.text

    async def mend(self, action, **form):
        return await self.post(f"/runs/{action}", data=form, headers={"Origin": ORIGIN})


@asynccontextmanager
async def open_admin(ledger, **settings):
    """`refund` fails once for a task whose id starts with "bad", and rejects "no"."""
    app = Receiver()

    @app.on_status("completed", max_attempts=1)
    async def refund(update, run):
        if update.task_id.startswith("bad") and run.attempt == 1:
            raise ConnectionError(f"the bank hung up on {update.task_id}")
        if update.task_id.startswith("no"):
            raise Reject("over the limit")

    @app.on_message(max_attempts=1)
    async def listen(update):
        raise ValueError(update.text)

    sources = {"default": Source(), "billing": Source(tokens=("billing-token",))}
    async with (
        app.open(
            Settings(ledger=str(ledger), sources=sources, **settings), dispatch=True
        ) as opened,
        Admin(opened) as client,
    ):
        yield client


@pytest.fixture
async def admin(ledger_url):
    async with open_admin(ledger_url) as client:
        yield client
