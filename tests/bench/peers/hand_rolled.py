"""The usual hand-written inbox: insert or ignore, handle, mark done, on one connection.

Concurrent requests share the connection's open transaction, so one commit often serves several.
That makes it about twice as quick as a commit for each statement.
"""

from contextlib import asynccontextmanager

import aiosqlite
from litestar import Litestar, Request, Response, post

from tests.bench.peers.common import answer, handle, read

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE inbox (key TEXT PRIMARY KEY, body BLOB NOT NULL, done INTEGER NOT NULL DEFAULT 0);
"""


@asynccontextmanager
async def database(app):
    async with aiosqlite.connect("inbox.db") as app.state.db:
        await app.state.db.executescript(SCHEMA)
        yield


@post("/push")
async def push(request: Request) -> Response:
    key, body = await read(request)
    db = request.app.state.db
    cursor = await db.execute("INSERT OR IGNORE INTO inbox (key, body) VALUES (?, ?)", (key, body))
    await db.commit()
    if cursor.rowcount:
        handle(body)
        await db.execute("UPDATE inbox SET done = 1 WHERE key = ?", (key,))
        await db.commit()
    return answer(new=bool(cursor.rowcount))


app = Litestar([push], lifespan=[database])
