"""A Receiver opened in the test's own loop, with the calls that these tests repeat."""

import json
from contextlib import asynccontextmanager

from receiver.ledger.tasks.labels import TaskLabels
from receiver.settings import Settings
from receiver.util.clock import Clock
from tests.support import DATA, encode


class StillClock(Clock):
    def __init__(self):
        self.time = 1_800_000_000.0

    def now(self):
        return self.time

    def advance(self, seconds):
        self.time += seconds


class Opened:
    def __init__(self, components):
        self.components = components
        self.ledger = components.ledger
        self.finished = []
        if components.dispatcher:
            components.dispatcher.observers.append(self.finished.append)

    def push(self, payload, source="default", ref=None, **options):
        options.setdefault("labels", TaskLabels(ref=ref))
        return self.components.intake.receive(encode(payload), source=source, **options)

    async def drain(self):
        await self.components.dispatcher.drain()

    async def handle(self, payload, **options):
        receipt = await self.push(payload, **options)
        await self.drain()
        return receipt

    async def advance(self, seconds):
        self.components.clock.advance(seconds)
        await self.drain()

    async def counts(self):
        runs = (await self.ledger.reports.summary()).runs
        return {str(state): count for state, count in runs.items() if count}

    async def has_runs(self, **counts):
        return await self.counts() == counts

    def states(self):
        return [each.state for each in self.finished]


@asynccontextmanager
async def open_app(app, ledger, *, dispatch=True, clock=None, **settings):
    settings = Settings(ledger=ledger, **{"ending_grace": 0} | settings)
    async with app._open(settings, dispatch=dispatch, clock=clock or StillClock()) as components:
        yield Opened(components)


def recorded():
    """Each file of recorded or constructed traffic, as (name, entries, expected)."""
    for folder in ("recordings", "cases"):
        for name, expected in json.loads((DATA / folder / "expected.json").read_text()).items():
            entries = []
            for line in (DATA / folder / name).read_text("utf-8").splitlines():
                entry = json.loads(line)
                entries.append(
                    (entry["headers"], entry["body"].encode())
                    if "body" in entry
                    else ({}, line.encode())
                )
            yield name, entries, expected
