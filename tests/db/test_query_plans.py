"""What a delivery or a run costs must not grow with the ledger."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from receiver.db import database, statements

LEDGER = Path(statements.__file__).parents[1] / "ledger"
PATTERNS = (
    "deliveries/*",
    "tasks/deadlines",
    "tasks/reading",
    "runs/*",
    "counts",
    "reports/export",
    "upkeep/health",
    "upkeep/integrity",
    "upkeep/retention",
    "tasks/loading",
    "sends/tokens",
)
FILES = sorted(file for pattern in PATTERNS for file in LEDGER.glob(f"{pattern}.sql"))
NAMES = [
    name
    for file in FILES
    for name in re.findall(
        r"^-- name: (\w+)$",
        file.read_text(),
        re.MULTILINE,
    )
    if name != "tasks_in_states"  # get_tasks without a ref or a topic reads every task
]
# Lists of parameters, subqueries, and tables with a cap on their rows.
SMALL = re.compile(
    r"SCAN (json_each|w\b|\(subquery|SUBQUERY|CONSTANT|n\b"
    r"|ledger_(dispatchers|handlers|refused|retention))"
)


@pytest.mark.parametrize("name", NAMES)
def test_no_statement_scans_a_table(name):
    query = statements.statement(name, "sqlite")
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("".join(database.LEDGER.scripts("sqlite")))
        plan = connection.execute(f"EXPLAIN QUERY PLAN {query.sql}", [1] * len(query.parameters))
        # SQLite 3.35 says "SCAN TABLE name AS alias".
        steps = [re.sub(r"TABLE (\w+ AS )?", "", row[3]) for row in plan]
    assert [step for step in steps if step.startswith("SCAN") and not SMALL.match(step)] == []
