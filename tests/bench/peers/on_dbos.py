"""DBOS on SQLite, with the update's key as the workflow id. The workflow has no steps."""

from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from litestar import Litestar, Request, Response, post

from tests.bench.peers.common import answer, handle, read

DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})


@DBOS.workflow()
async def workflow(body):
    handle(body)


@asynccontextmanager
async def launched(app):
    DBOS.launch()
    yield
    DBOS.destroy()


@post("/push")
async def push(request: Request) -> Response:
    key, body = await read(request)
    with SetWorkflowID(key):
        await DBOS.start_workflow_async(workflow, body)
    return answer(new=True)  # DBOS does not say whether the workflow was there before.


app = Litestar([push], lifespan=[launched])
