"""Huey on SQLite with synced commits: `put_if_empty` finds duplicates, a task handles the rest."""

import subprocess
import sys
from contextlib import asynccontextmanager

from huey import SqliteHuey
from litestar import Litestar, Request, Response, post

from tests.bench.peers.common import answer, handle, read

huey = SqliteHuey(filename="huey.db", fsync=True, results=False, timeout=60)
enqueue = huey.task()(handle)


@asynccontextmanager
async def consumer(app):
    """Huey's own consumer process, made quiet and told to poll every 10 ms."""
    command = [sys.executable, "-m", "huey.bin.huey_consumer", f"{__name__}.huey"]
    options = ["--quiet", "--no-periodic", "--delay=0.01", "--max-delay=0.01"]
    with subprocess.Popen(command + options) as process:
        try:
            yield
        finally:
            process.terminate()


@post("/push")
async def push(request: Request) -> Response:
    key, body = await read(request)
    if new := huey.put_if_empty(key, 1):
        enqueue(body)
    return answer(new=new)


app = Litestar([push], lifespan=[consumer])
