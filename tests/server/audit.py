"""Holds a ledger against what senders were told and what the witness handlers did."""

import asyncio
import json
import sqlite3
from collections import Counter, defaultdict, namedtuple
from contextlib import closing, suppress

from receiver.settings.values import is_postgres
from tests.support import until

Note = namedtuple("Note", "event handler task step update attempt key pid")
HANDLERS_OF_STEP = [{"effect", "once"}] * 2 + [{"effect", "flaky"}] * 2 + [{"effect", "once"}]


def rows(ledger, query):
    """Read with the database's own driver, past all of the receiver's code."""
    if not is_postgres(str(ledger)):
        with closing(sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)) as connection:
            return connection.execute(query).fetchall()

    async def fetch():
        import asyncpg

        settings = {"search_path": "public, a2a_receiver"}
        connection = await asyncpg.connect(ledger, server_settings=settings)
        try:
            return [tuple(row) for row in await connection.fetch(query)]
        finally:
            await connection.close()

    return asyncio.run(fetch())


def run_states(ledger):
    return dict(rows(ledger, "SELECT state, count(*) FROM ledger_runs GROUP BY state"))


def is_settled(ledger):
    return not rows(
        ledger,
        "SELECT 1 FROM ledger_runs WHERE state <> 'succeeded'"
        " AND state IN ('pending', 'running', 'retrying') LIMIT 1",
    )


async def settled(ledger, timeout=60):
    await until(lambda: asyncio.to_thread(is_settled, ledger), timeout)


async def recorded(ledger, load):
    """Wait until the ledger has as many updates as were answered or spooled."""
    promised = len(load.answered) + len(load.spooled)

    def nothing_is_missing():
        return rows(ledger, "SELECT count(*) FROM ledger_updates")[0][0] >= promised

    await until(lambda: asyncio.to_thread(nothing_is_missing), 60)


def notes(folder):
    found = []
    for line in (folder / "trace.jsonl").read_text().splitlines():
        with suppress(json.JSONDecodeError):
            found.append(Note(*json.loads(line)))
    return found


def audit(ledger, folder, load):
    """Assert the guarantees of a settled ledger, and return what happened to it."""
    assert not load.faults, load.faults[:5]
    sent = Counter([*load.answered.values(), *load.spooled])
    effects = rows(ledger, "SELECT update_id, task, step FROM effects")
    found = Counter(row[1:] for row in effects)
    assert found == sent, f"effects: lost {sent - found}, extra {found - sent}"
    updates = {row[0]: row[1:] for row in effects}
    assert load.answered.items() <= updates.items(), "an answer named another update"
    stored = Counter(row[0] for row in rows(ledger, "SELECT id FROM ledger_updates"))
    assert stored == Counter(updates.keys()), f"updates: {stored.keys() ^ updates.keys()}"

    starts, steps, current = defaultdict(list), defaultdict(list), {}
    for note in notes(folder):
        if note.event == "start":
            starts[note.update, note.handler].append(note)
            steps[note.task, note.handler].append(note.step)
            current[note.task] = note[1:]
        else:
            assert current[note.task] == note[1:], f"{note} overlapped {current[note.task]}"
    for line, seen in steps.items():
        assert seen == sorted(seen), f"{line} ran in the order {seen}"

    runs = rows(
        ledger,
        "SELECT u.id, r.handler, r.state, r.attempt FROM ledger_runs r"
        " JOIN ledger_updates u ON u.task = r.task AND u.seq = r.seq",
    )
    assert {run[:2] for run in runs} == {
        (update, handler)
        for update, (_, step) in updates.items()
        for handler in HANDLERS_OF_STEP[step]
    }
    for run in runs:
        _check_run(*run[1:], starts[run[:2]])

    if not is_postgres(str(ledger)):
        assert rows(ledger, "PRAGMA integrity_check") == [("ok",)]
    interrupted = "SELECT count(*) FROM ledger_failures WHERE error LIKE 'Interrupted%'"
    return {
        "deliveries answered": load.answers,
        "duplicates among them": load.codes[200],
        "pushes spooled": len(load.spooled),
        "updates": len(updates),
        "runs": len(runs),
        "attempts interrupted": rows(ledger, interrupted)[0][0],
        "runs held": sum(run[2] == "held" for run in runs),
    }


def _check_run(handler, state, last_attempt, starts):
    attempts = [note.attempt for note in starts]
    assert attempts == sorted(set(attempts)), f"an attempt ran twice: {starts}"
    assert len({note.key for note in starts}) <= 1, f"run.key changed: {starts}"
    if handler == "once":
        assert len(attempts) <= 1, f"at_most_once ran again: {starts}"
        if state == "held":
            return
    assert state == "succeeded", f"{state}: {starts}"
    assert attempts[-1:] == [last_attempt], f"attempt {last_attempt} succeeded: {starts}"
