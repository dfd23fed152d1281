"""Grow a ledger by copying its tasks, many times quicker than the intake could fill it.

Each copy gets a random task id, so that the index of keys is as scattered as with real traffic.
A copy keeps its original's digests and payloads: only their size matters to the benchmark.
"""

import sqlite3
from contextlib import closing

from receiver.protocol.digest import task_key
from tests.bench.processes import require
from tests.bench.workload import new_id

_TASK = {
    "number": "number + :offset",
    "key": "task_key(source, new_id(number + :offset))",
    "task_id": "new_id(number + :offset)",
    "created_at": "created_at - :age",
    "heard_at": "heard_at - :age",
}


def grow_ledger(path, times):
    """Make the ledger, which must be closed and have no unfinished run, `times` times as large."""
    ids = {}
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -100000")
        db.create_function("task_key", 2, task_key)
        db.create_function("new_id", 1, lambda number: ids.setdefault(number, new_id()))
        (tasks,) = db.execute("SELECT max(number) FROM ledger_tasks").fetchone()
        statements = [_copying(db, "ledger_tasks", "number", _TASK)] + [
            _copying(db, table, "task", {"task": "task + :offset"})
            for table in ("ledger_facts", "ledger_updates", "ledger_runs")
        ]
        for copy in range(1, times):
            values = {"tasks": tasks, "offset": copy * tasks, "age": (times - copy) * 60}
            for statement in statements:
                db.execute(statement, values)
            db.commit()
            ids.clear()
        db.execute("UPDATE ledger_counts SET value = value * ? WHERE minute = 0", (times,))
        totals = db.execute(
            "SELECT name, sum(value) FROM ledger_counts WHERE minute = 0 GROUP BY 1"
        )
        for name, total in totals.fetchall():
            (rows,) = db.execute(f"SELECT count(*) FROM ledger_{name}").fetchone()
            require(f"Rows of {name}", rows, total)


def _copying(db, table, task_column, changes):
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    values = ", ".join(changes.get(column, column) for column in columns)
    return f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {task_column} <= :tasks"
