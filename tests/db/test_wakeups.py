"""A commit wakes its subscribers in every process."""

import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from receiver.db import sqlite_wakeups
from receiver.protocol.digest import task_key
from tests.support import until


@pytest.fixture(autouse=True)
def only_announcements_wake(monkeypatch):
    monkeypatch.setattr(sqlite_wakeups, "RECHECK_INTERVAL", 3600)


@asynccontextmanager
async def listening(db, topic):
    """An event that the next call sets. The first call comes when the listening has begun."""
    woken = asyncio.Event()
    with db.changes.subscribe(topic, woken.set):
        await woken.wait()
        woken.clear()
        yield woken


async def announce(db, *topics, **options):
    async def work(tx):
        await tx.run("add_probe", padding="")
        await tx.run("remove_probe")
        tx.announce(*topics, **options)

    await db.write(work)


async def test_only_the_announced_topics_subscribers_are_called(connect, ledger_url):
    writer, listener = await connect(ledger_url), await connect(ledger_url)
    topic, others = "it's a topic, é", []
    async with listening(listener, topic) as woken:
        with listener.changes.subscribe("other", lambda: others.append(1)):
            await announce(writer, topic, here=False)
            await woken.wait()
    assert others == []


async def test_another_process_wakes_a_subscriber(connect, ledger_url):
    script = """if True:
        import asyncio, sys
        from receiver.db.opening import open_database

        async def work(tx):
            tx.announce("topic")

        async def main():
            db = await open_database(sys.argv[1])
            await db.write(work)
            await db.close()

        asyncio.run(main())"""
    async with listening(await connect(ledger_url), "topic") as woken:
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, ledger_url)
        assert await process.wait() == 0
        await woken.wait()


async def test_more_topics_than_one_message_holds(connect, ledger_url):
    writer, listener = await connect(ledger_url), await connect(ledger_url)
    topics = [task_key("default", str(number)) for number in range(3000)]
    woken = set()
    async with listening(listener, "begun"), asyncio.TaskGroup() as group:

        async def wait_for(topic):
            with listener.changes.subscribe(topic, lambda: woken.add(topic)):
                await until(lambda: len(woken) == 30)

        for topic in topics[::100]:
            group.create_task(wait_for(topic))
        await asyncio.sleep(0)
        await announce(writer, *topics)


async def test_a_commit_whose_caller_was_cancelled_still_announces(connect, tmp_path):
    db = await connect(tmp_path / "receiver.db")
    begun, cancelled = threading.Event(), threading.Event()

    async def work(tx):
        begun.set()
        cancelled.wait(60)
        tx.announce("topic")

    async with listening(db, "topic") as woken:
        writing = asyncio.create_task(db.write(work))
        await until(begun.is_set)
        writing.cancel()
        await asyncio.wait([writing])
        cancelled.set()
        await woken.wait()


async def test_a_commit_whose_writer_died_unheard_is_noticed(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_wakeups, "RECHECK_INTERVAL", 0.05)
    writer, listener = await connect(tmp_path / "a.db"), await connect(tmp_path / "a.db")
    async with listening(listener, "topic") as woken:
        await asyncio.sleep(0.02)  # a file's time moves in steps of some milliseconds
        await announce(writer)
        await woken.wait()


async def test_a_killed_listeners_pipe_is_removed(connect, tmp_path):
    db = await connect(tmp_path / "a.db")
    pipe = tmp_path / "a.db-locks" / "1-dead.pipe"
    pipe.parent.mkdir(exist_ok=True)
    os.mkfifo(pipe)
    await announce(db, "topic")
    assert not pipe.exists()


async def test_postgresql_is_notified_only_while_another_process_listens(connect, postgres_url):
    import asyncpg

    writer, heard = await connect(postgres_url), asyncio.Queue()
    observer = await asyncpg.connect(postgres_url)
    try:
        await observer.add_listener("a2a_receiver_changes", lambda *a: heard.put_nowait(a[-1]))
        async with listening(writer, "own"):
            await announce(writer, "first")
            async with listening(await connect(postgres_url), "second"):
                await announce(writer, "second")
        assert (await heard.get()).split() == ["second"]
    finally:
        await observer.close()


async def test_listening_goes_on_after_postgresql_restarts(connect, postgres, postgres_url):
    listener = await connect(postgres_url)
    async with listening(listener, "topic") as woken:
        await asyncio.to_thread(postgres.restart)
        locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ShareLock'"
        await until(lambda: postgres.sql(postgres_url, locks) == ["1"])
        await announce(listener)
        woken.clear()
        await announce(await connect(postgres_url), "topic")
        await woken.wait()
