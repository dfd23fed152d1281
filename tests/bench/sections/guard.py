"""What the guard's middleware costs, with an empty store and with a million keys.

Calls go straight into the ASGI app of an agent on the official SDK. A server and a network would
add the same time to both sides, and make the guard's share smaller.
"""

import asyncio
import json
import sqlite3
import statistics
import time
import uuid
from contextlib import closing
from unittest import mock

from receiver.guard import Guard
from receiver.guard.asgi import Answer, receiving
from tests.bench import report
from tests.bench.processes import require
from tests.guard.agent import Agent

_FILL = """
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
INSERT INTO guard_keys
SELECT key, key, key, key, n, 1, :now, :now + 86400 + n * 0.5, 'answered', key || 'task', NULL
FROM (SELECT n, lower(hex(randomblob(16))) AS key FROM numbers) ORDER BY key
"""


def guard(plan):
    """The guard"""
    asyncio.run(_measure(plan))


async def _measure(plan):
    agent, many, calls = Agent(""), plan.size(1_000_000), plan.size(300) * plan.rounds

    async def bare(scope, receive, send):
        await agent.app(scope | {"who": ""}, receive, send)

    paths = [plan.folder() / "guard.db" for _ in range(2)]
    empty, full = (Guard(bare, ledger=path) for path in paths)
    await full._open()
    await full._close()
    with closing(sqlite3.connect(paths[1])) as connection, connection:
        connection.execute(_FILL, {"count": many, "now": time.time()})
    apps = [bare, empty, full]
    await full._open()

    database = await empty._keys.open()
    with (
        mock.patch.object(database, "write", wraps=database.write) as write,
        mock.patch.object(empty._keys, "_prune"),  # once a minute, however many sends there are
    ):
        sent = [_new_send() for _ in range(calls)]
        for body in sent:
            _, answer = await _call(empty, body)
    commits = write.call_count / calls
    get = {"jsonrpc": "2.0", "id": 1, "method": "GetTask"}
    get["params"] = {"id": answer["result"]["task"]["id"]}

    passed = await _medians(apps, 10 * calls, lambda app, number: get)
    bodies = {app: [_new_send() for _ in range(calls)] for app in apps}
    new = await _medians(apps, calls, lambda app, number: bodies[app][number])
    repeated = await _medians(apps[1:], calls, lambda app, number: bodies[app][number])
    require("Runs of the executor", len(agent.heard), 4 * calls)
    for each in (empty, full):
        await each._close()
    await agent.handler.aclose()

    report.table(
        ["Median time of", "Agent alone", "With the guard", f"With {many:,} keys kept"],
        [
            ["A call that is passed on (`GetTask`)", *map(_microseconds, passed)],
            ["A new send", *map(_microseconds, new)],
            ["A repeat", "", *map(_microseconds, repeated)],
        ],
    )
    added = 100 * (passed[1] / passed[0] - 1)
    report.paragraph(
        f"A new send takes {commits:g} commits. "
        f"A call that is passed on takes {added:.1f}% longer. "
        f"With {many:,} keys, a new send takes {new[2] / new[1]:.2f} times as long, "
        f"and a repeat {repeated[1] / repeated[0]:.2f} times."
    )


def _new_send():
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": "one"}]}
    return {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}


async def _medians(apps, calls, body_for):
    """The apps take turns call by call, so that a change in the machine's load meets them all."""
    seconds = {app: [] for app in apps}
    for number in range(calls):
        first = number % len(apps)
        for app in apps[first:] + apps[:first]:
            seconds[app].append((await _call(app, body_for(app, number)))[0])
    return [statistics.median(seconds[app]) for app in apps]


async def _call(app, document):
    headers = [(b"content-type", b"application/json"), (b"a2a-version", b"1.0")]
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": headers}
    answer, receive = Answer(), receiving(json.dumps(document).encode())
    started_at = time.perf_counter()
    await app(scope, receive, answer.add)
    seconds = time.perf_counter() - started_at
    require("An answer with a result", "result" in answer.document(), True)
    return seconds, answer.document()


def _microseconds(seconds):
    return f"{seconds * 1e6:,.0f} µs"
