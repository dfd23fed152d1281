"""A replica whose connection to PostgreSQL is lost while its handlers run."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from receiver import Receiver
from receiver.dispatch import dispatcher
from receiver.ledger.runs import recovery
from tests.opened import open_app
from tests.support import status, until


@pytest.fixture(autouse=True)
def frequent_reviews(monkeypatch):
    monkeypatch.setattr(dispatcher, "_REVIEW_INTERVAL", 0.05)
    monkeypatch.setattr(dispatcher, "_ERROR_PAUSE", 0.02)


@pytest.fixture
def outage(postgres, postgres_url):
    """As in a restart, every connection to the database ends, and no new one is accepted."""
    server, _, name = postgres_url.rpartition("/")

    async def sql(statement):
        await asyncio.to_thread(postgres.sql, f"{server}/postgres", statement)

    @asynccontextmanager
    async def during(*replicas):
        await sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        await sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname='{name}'")
        try:
            await until(lambda: not any(each.components.dispatcher.leading for each in replicas))
            yield
        finally:
            await sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        await until(lambda: all(each.components.dispatcher.leading for each in replicas))

    return during


def waiting(events, go, name="work"):
    app = Receiver(name=name)

    @app.on_status(name=name, backoff=0)
    async def work(run):
        events.append(f"began {run.attempt}")
        try:
            await go.wait()
        except asyncio.CancelledError:
            events.append(f"stopped {run.attempt}")
            raise

    return app


@pytest.mark.parametrize("ends", ["during the outage", "after it"])
async def test_a_lone_replicas_attempts_go_on(postgres_url, outage, monkeypatch, ends):
    monkeypatch.setattr(recovery, "TAKEOVER", 0)
    events, go = [], asyncio.Event()
    async with open_app(waiting(events, go), postgres_url) as r:
        await r.push(status())
        await until(lambda: events)
        async with outage(r):
            if ends == "during the outage":
                go.set()
        go.set()
        await r.handle(status("next"))
    assert (events, r.states()) == (["began 1"] * 2, ["succeeded"] * 2)


async def test_replicas_give_each_other_time_to_come_back(postgres_url, outage, monkeypatch):
    monkeypatch.setattr(recovery, "TAKEOVER", 3600)
    events, go, back = [], asyncio.Event(), asyncio.Event()
    async with open_app(waiting(events, go), postgres_url) as slow:
        await slow.push(status())
        async with open_app(waiting(events, go), postgres_url) as quick:
            register = slow.ledger.dispatchers.register

            async def register_late(*arguments):
                await back.wait()
                await register(*arguments)

            slow.ledger.dispatchers.register = register_late
            async with outage(quick):
                pass
            assert (await quick.ledger.dispatchers.review()).awaits_takeover
            back.set()
            go.set()
            await until(lambda: slow.finished)
    assert (events, slow.states()) == (["began 1"], ["succeeded"])


async def test_a_replica_that_knows_of_others_stops_its_attempts_in_a_long_outage(
    postgres_url, outage, monkeypatch
):
    monkeypatch.setattr(recovery, "TAKEOVER", 0.2)
    events, go = [], asyncio.Event()
    async with open_app(waiting(events, go), postgres_url) as r:
        await r.push(status())
        async with open_app(waiting(events, go), postgres_url) as other:
            await until(lambda: r.components.dispatcher._review.has_replicas)
            async with outage(r, other):
                await until(lambda: "stopped 1" in events)
            go.set()
            await until(lambda: other.has_runs(succeeded=1))
    assert events == ["began 1", "stopped 1", "began 2"]


async def test_a_replica_that_stays_away_is_taken_over_and_stops_when_it_is_back(
    postgres_url, outage, monkeypatch
):
    monkeypatch.setattr(recovery, "TAKEOVER", 0.1)
    events, go, back = [], asyncio.Event(), asyncio.Event()
    async with open_app(waiting(events, go), postgres_url) as away:
        await away.push(status())
        register = away.ledger.dispatchers.register

        async def register_late(*arguments):
            await back.wait()
            await register(*arguments)

        away.ledger.dispatchers.register = register_late
        async with outage():
            await until(lambda: away.ledger.dispatchers.is_lost)
        async with open_app(waiting(events, go), postgres_url) as newcomer:
            await until(lambda: "began 2" in events)
            back.set()
            await until(lambda: "stopped 1" in events)
            go.set()
            await newcomer.drain()
    assert (away.states(), newcomer.states()) == ([], ["succeeded"])
