"""Knocker with its defaults. These include `synchronous=NORMAL`, so commits are not synced."""

import asyncio
from contextlib import asynccontextmanager

import knocker
from litestar import Litestar, Request, Response, post

from tests.bench.peers.common import answer, handle, read

inbox = knocker.open("knocker.db")
inbox.add_endpoint(name="a2a", path="/push")
inbox.add_handler(endpoint="a2a", handler=lambda event, tx: handle(event.body))


@asynccontextmanager
async def worker(app):
    task = asyncio.create_task(inbox.run_worker())
    yield
    task.cancel()


@post("/push")
async def push(request: Request) -> Response:
    key, body = await read(request)
    return answer(new=not inbox.receive(endpoint="a2a", body=body, dedupe_key=key).duplicate)


app = Litestar([push], lifespan=[worker])
