"""Trouble with a SQLite file strands no run, and stops no healthy one."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from receiver import LedgerUnavailable, Receiver
from tests.opened import open_app
from tests.support import status, until


@pytest.mark.parametrize("wants", ["update", "task"])
@pytest.mark.parametrize("value", ["'{broken'", "CAST(x'7bff7d' AS TEXT)"], ids=["json", "utf-8"])
@pytest.mark.parametrize("column", ["payload", "memory"])
async def test_an_unreadable_value_fails_only_its_own_run(tmp_path, column, value, wants):
    app, path = Receiver(), tmp_path / "a.db"
    function = {"update": lambda update: None, "task": lambda task: None}[wants]
    app.on_status(name="read", max_attempts=1)(function)
    app.on_failure(name="alert")(lambda: None)
    async with open_app(app, str(path), dispatch=False) as r:
        await asyncio.gather(*(r.push(status(f"t{n}")) for n in range(5)))
    damage = {
        "payload": f"UPDATE ledger_updates SET payload = {value} WHERE task = 3",
        "memory": f"UPDATE ledger_tasks SET memory = {value} WHERE number = 3",
    }
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(damage[column])
    async with open_app(app, str(path), shutdown_grace=0) as r:
        await asyncio.wait_for(r.drain(), 5)
    states = {each.run.task: each.state for each in r.finished if each.handler == "read"}
    is_read = (column, wants) != ("memory", "update")
    assert states == dict.fromkeys((1, 2, 4, 5), "succeeded") | {
        3: "failed" if is_read else "succeeded"
    }


async def test_a_claim_that_is_committed_and_reported_as_failed_strands_no_run(tmp_path):
    app, path, elsewhere = Receiver(), tmp_path / "a.db", tmp_path / "b.db"
    app.on_status(name="work", at_most_once=True)(lambda: None)
    async with open_app(app, str(path)) as r:
        await r.drain()
        db, locked = r.ledger.db, r.ledger.db._locked

        async def move_the_file_after_the_commit(*arguments):
            db._locked = locked
            result = await locked(*arguments)
            path.rename(elsewhere)
            return result

        db._locked = move_the_file_after_the_commit
        with pytest.raises(LedgerUnavailable, match="deleted or replaced"):
            await r.push(status())
        elsewhere.rename(path)
        await until(lambda: r.has_runs(succeeded=1))
