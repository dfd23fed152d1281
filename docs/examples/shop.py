"""A shop that has an agent decide on refunds: uvicorn shop:web --workers 2

Any worker can stream a refund's progress and take the customer's answer. One worker runs the
handler. The orders are in the shop's own database, apart from the ledger.
"""

import json
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from receiver import KeyConflict, Receiver, Run, Task

app = Receiver()


class Refund(BaseModel):
    cents: int


class Answer(BaseModel):
    question: str  # the id of the event that asked
    text: str


def sql(statement: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect("shop.db")) as database, database:
        return database.execute(statement, values).fetchall()


@app.on_status("completed", topic="refund")
def book_refund(task: Task, run: Run) -> None:
    # After a crash this can run again. The WHERE clause then keeps it from booking twice.
    sql(
        "UPDATE orders SET refunded = refunded + ?, refund_key = ?"
        " WHERE id = ? AND refund_key IS NULL",
        task.parse(Refund).cents,
        run.key,
        task.ref,
    )


@asynccontextmanager
async def lifespan(web: FastAPI):
    sql("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, refunded INT, refund_key TEXT)")
    sql("INSERT OR IGNORE INTO orders VALUES ('1042', 0, NULL)")
    async with app.running():
        yield


web = FastAPI(lifespan=lifespan)


async def refund_task(order: str) -> Task:
    tasks = await app.get_tasks(ref=order, topic="refund")
    if not tasks:
        raise HTTPException(404, "This order has no refund.")
    return tasks[0]


@web.get("/orders/{order}")
def show_order(order: str):
    rows = sql("SELECT refunded FROM orders WHERE id = ?", order)
    if not rows:
        raise HTTPException(404, "There is no such order.")
    return {"refunded": rows[0][0]}


@web.post("/orders/{order}/refund")
async def request_refund(order: str):
    text = f"Please refund order {order}."
    sent = await app.send(text, key=f"refund-{order}", ref=order, topic="refund")
    return {"task": sent.task_id}  # a second click gets the same task


@web.get("/orders/{order}/progress")
async def progress(order: str, last_event_id: Annotated[str | None, Header()] = None):
    task = await refund_task(order)
    events = (
        f"id: {update.id}\ndata: {json.dumps(update.to_dict())}\n\n"
        async for update in app.updates(task.id, after=last_event_id)
        if not update.stale
    )
    return StreamingResponse(events, media_type="text/event-stream")


@web.post("/orders/{order}/answer", status_code=204)
async def answer(order: str, given: Answer):
    task = await refund_task(order)
    with suppress(KeyConflict):  # someone has given another answer
        if await app.reply(task.id, given.text, key=given.question, question=given.question):
            return
    raise HTTPException(409, "The agent no longer asks this question.")
