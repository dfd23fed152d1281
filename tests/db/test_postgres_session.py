"""A replica's one session shows that it is alive, so little may end it."""

import asyncio
import threading
from contextlib import asynccontextmanager

import anyio
import pytest

from receiver import Receiver, SetupError
from tests.opened import open_app
from tests.ports import free_port
from tests.support import status, until

asyncpg = pytest.importorskip("asyncpg")

_END_THE_WRITER = """SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


@asynccontextmanager
async def beside_a_run(app, url):
    """Fails if what is done in the block interrupts an unrelated run."""
    go = asyncio.Event()
    app.on_status("working", name="bystander", at_most_once=True)(go.wait)
    async with open_app(app, url) as r:
        await r.push(status("unrelated", "working"))
        try:
            yield r
        finally:
            go.set()
        await r.drain()
    assert [each.state for each in r.finished if each.handler == "bystander"] == ["succeeded"]


async def test_a_write_that_anyio_cancels_interrupts_no_run(postgres_url):
    """Starlette cancels through anyio, which cancels every await until the scope is left."""
    async with beside_a_run(Receiver(), postgres_url) as r:
        with anyio.CancelScope() as scope:

            async def work(tx):
                scope.cancel()
                await tx.run_users("SELECT pg_sleep(0.1)", ())

            await r.ledger.db.write(work)
        assert scope.cancelled_caught


async def test_an_unreachable_foreign_table_fails_only_its_attempt(postgres_url):
    app = Receiver(
        schema=f"""CREATE EXTENSION postgres_fdw;
        CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{free_port()}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER far;
        CREATE FOREIGN TABLE effects (task TEXT) SERVER far"""
    )

    @app.on_status("completed")
    async def effect(run):
        run.write_on_success("INSERT INTO effects VALUES ('x')")

    async with beside_a_run(app, postgres_url) as r:
        await r.push(status())
        (failed,) = await until(lambda: r.finished)
        assert "could not connect" in str(failed.error)


async def test_a_deferred_foreign_key_that_waits_fails_only_its_attempt(postgres_url, monkeypatch):
    from receiver.db import postgres_server

    shorter = postgres_server._SESSION_SETTINGS.replace("'2s'", "'0.2s'")  # the lock_timeout
    monkeypatch.setattr(postgres_server, "_SESSION_SETTINGS", shorter)
    app = Receiver(
        schema="""CREATE TABLE orders (id INT PRIMARY KEY); INSERT INTO orders VALUES (1), (2);
        CREATE TABLE refunds (id INT REFERENCES orders DEFERRABLE INITIALLY DEFERRED)"""
    )

    @app.on_status("completed")
    async def refund(update, run):
        run.write_on_success("INSERT INTO refunds VALUES (?)", [int(update.task_id)])

    async with open_app(app, postgres_url) as r:
        shop = await asyncpg.connect(postgres_url)
        try:
            await shop.execute("BEGIN; SELECT * FROM orders WHERE id = 1 FOR UPDATE")
            await asyncio.gather(r.push(status("1")), r.push(status("2")))
            await until(lambda: len(r.finished) == 2)
        finally:
            await shop.close()
    assert {each.task_id: each.state for each in r.finished} == {"1": "retrying", "2": "succeeded"}


async def test_the_servers_idle_session_timeout_interrupts_no_run(postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    postgres.sql(postgres_url, f"ALTER DATABASE {name} SET idle_session_timeout = '1s'")
    async with beside_a_run(Receiver(), postgres_url):
        control = await asyncpg.connect(postgres_url)
        await until(control.is_closed)


async def test_a_plain_handler_runs_once_through_lost_connections(postgres, postgres_url):
    app, go, events = Receiver(), threading.Event(), []

    @app.on_status()
    def work(run):
        events.append("start")
        go.wait(60)
        events.append("end")

    async with open_app(app, postgres_url) as r:
        try:
            await r.push(status())
            await until(lambda: events)
            for _ in range(2):
                owner = await until(lambda: r.ledger.db.owner)
                postgres.sql(postgres_url, _END_THE_WRITER)
                await until(lambda owner=owner: r.ledger.db.owner not in (None, owner))
        finally:
            go.set()
        await until(lambda: r.has_runs(succeeded=1))
    assert events == ["start", "end"]


async def test_a_database_that_cannot_hold_every_text_is_refused(postgres, postgres_url):
    server, _, name = postgres_url.rpartition("/")
    postgres.sql(postgres_url, f"CREATE DATABASE {name}_latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(SetupError, match=r"LATIN1.*UTF8"):
        async with open_app(Receiver(), f"{server}/{name}_latin"):
            pass
