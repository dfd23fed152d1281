"""Score 20 orders at once, and merge the results: python orchestrator.py [DEADLINE]

The agent hangs on one order. Kill this program at any point and start it again: no order is scored
twice, the deadlines stay as they were, and there is one report.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass

from receiver import Batch, Receiver, Run, Task

BATCH, SIZE = "batch-1", 20

app = Receiver(
    ledger="orchestrator.db",
    schema="CREATE TABLE IF NOT EXISTS reports (batch TEXT, points TEXT)",
)


@dataclass
class Order:
    id: int


@dataclass
class Score:
    order: int
    points: int


@app.on_batch_done(topic="score")
async def merge(batch: Batch, run: Run) -> None:
    tasks = await app.get_tasks(batch=batch.name, state="completed")
    scores = [task.parse(Score) for task in tasks]
    points = json.dumps({score.order: score.points for score in scores})
    run.write_on_success("INSERT INTO reports VALUES (?, ?)", (batch.name, points))


@app.on_overdue(topic="score")
async def give_up(task: Task) -> None:
    await app.cancel(task.id, source=task.source)


def reports() -> list[tuple[str, str]]:
    with closing(sqlite3.connect("file:orchestrator.db?mode=ro", uri=True)) as ledger:
        return ledger.execute("SELECT batch, points FROM reports").fetchall()


async def main(deadline: float) -> None:
    async with app.running():
        orders = {str(id): Order(id) for id in range(SIZE)}
        await app.send_batch(BATCH, orders, topic="score", deadline=deadline)
        print(f"Queued {SIZE} orders.", flush=True)
        while not reports():
            await asyncio.sleep(0.1)
    for batch, points in reports():
        print(f"Report on {batch}: {points}")


if __name__ == "__main__":
    asyncio.run(main(deadline=float(sys.argv[1]) if sys.argv[1:] else 10))
