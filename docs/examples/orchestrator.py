"""Score 20 orders at once, and merge the results: python orchestrator.py [DEADLINE]

The agent hangs on one order. Kill this program at any point and start it again: the deadlines stay
as they were, and there is one report. Only a send that the kill cut short is made a second time.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass

from receiver import Receiver, Run, Task

BATCH, SIZE = "batch-1", 20
ENDINGS = ("completed", "failed", "canceled", "rejected")

app = Receiver(
    ledger="orchestrator.db",
    schema="CREATE TABLE IF NOT EXISTS reports (batch TEXT PRIMARY KEY, points TEXT)",
)


@dataclass
class Order:
    id: int


@dataclass
class Score:
    order: int
    points: int


@app.on_status(*ENDINGS, topic="score")
@app.on_overdue(topic="score", name="merge_overdue")
async def merge(task: Task, run: Run) -> None:
    tasks = await app.get_tasks(ref=task.ref, topic="score")
    if len(tasks) == SIZE and all(each.state in ENDINGS or each.overdue for each in tasks):
        scores = [each.parse(Score) for each in tasks if each.state == "completed"]
        points = json.dumps({score.order: score.points for score in scores}, sort_keys=True)
        # Several runs may find the batch complete. The primary key lets one of them write.
        insert = "INSERT INTO reports VALUES (?, ?) ON CONFLICT DO NOTHING"
        run.write_on_success(insert, (task.ref, points))


@app.on_overdue(topic="score")
async def give_up(task: Task) -> None:
    await app.cancel(task.id, source=task.source)


async def main(deadline: float) -> None:
    async with app.running():
        sends = [
            app.send(Order(id), key=f"{BATCH}-{id}", ref=BATCH, topic="score", deadline=deadline)
            for id in range(SIZE)
        ]
        tasks = await asyncio.gather(*sends)
        print(f"Sent {SIZE} orders.", flush=True)
        for sent in tasks:
            await app.wait(sent, handled=True)
    with closing(sqlite3.connect("orchestrator.db")) as ledger:
        for batch, points in ledger.execute("SELECT batch, points FROM reports"):
            print(f"Report on {batch}: {points}")


if __name__ == "__main__":
    asyncio.run(main(deadline=float(sys.argv[1]) if sys.argv[1:] else 10))
