"""An embedded webhook, with a switch that makes the ledger fail in chosen ways."""

from contextlib import asynccontextmanager

import httpx

from receiver import Receiver
from receiver.errors import CommitUnknown, LedgerUnavailable
from receiver.settings import Settings, Source
from tests.support import TOKEN, encode, until


class Embedded:
    """`mode` is "up", "down", "hangs", or "loses answers" for a commit that only seems to fail."""

    def __init__(self, components, client):
        self.intake, self.ledger, self.client = components.intake, components.ledger, client
        self.settings = components.settings
        self.mode = "up"
        db = self.ledger.db
        db.read, db.write = self._switched(db.read), self._switched(db.write)

    def _switched(self, transact):
        async def switched(work, **options):
            await until(lambda: self.mode != "hangs")
            mode = self.mode
            result = None if mode == "down" else await transact(work, **options)
            if mode != "up":
                raise (LedgerUnavailable if mode == "down" else CommitUnknown)("switched off")
            return result

        return switched

    async def push(self, payload, token=TOKEN, source="default", **headers):
        headers["Authorization"] = f"Bearer {token}"
        return await self.client.post(f"/push/{source}", content=encode(payload), headers=headers)

    async def spool(self, *payloads, **options):
        for payload in payloads:
            answer = await self.push(payload, **options)
            assert (answer.status_code, answer.json()) == (202, {"result": "spooled"})

    async def recover(self):
        self.mode = "up"
        await until(lambda: not self.intake.spool_status().entries)

    async def text(self, task_id="t1"):
        return (await self.ledger.tasks.load("default", task_id)).artifacts[0].text


@asynccontextmanager
async def embedded(**settings):
    settings.setdefault("sources", {"default": Source(tokens=(TOKEN,))})
    app = Receiver()
    transport = httpx.ASGITransport(app.asgi)
    async with (
        app._open(Settings(**settings)) as components,
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as client,
    ):
        opened = Embedded(components, client)
        try:
            yield opened
        finally:
            if opened.mode == "hangs":
                opened.mode = "down"
