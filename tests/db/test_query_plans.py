"""The named statements: their columns, and that their cost does not grow with the ledger."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import Struct

from receiver.db import statements
from receiver.db.database import LEDGER

FOLDER = Path(statements.__file__).parents[1] / "ledger"
# A statement that reads a whole table says so in its comment, in one of these ways.
ADMITTED = re.compile(r"reads (the whole table|every)")
NAMES = [
    name
    for file in sorted(FOLDER.rglob("*.sql"))
    if file.parent.name != "reports" or file.stem == "export"
    for name, comment in re.findall(
        r"^-- name: (\w+)(?: \[sqlite\])?\n((?:--.*\n)*)", file.read_text(), re.MULTILINE
    )
    if not ADMITTED.search(comment.replace("\n--", "")) and name != "withdraw_approvals"
]
# Tables with a row for each source, process or handler, or with a cap on their rows.
SMALL = re.compile(r"ledger_(agents|apps|dispatchers|handlers|mark|refused|retention)")


@pytest.fixture(scope="module")
def empty():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("".join(LEDGER.scripts("sqlite")))
        yield connection


@pytest.mark.parametrize("name", NAMES)
def test_no_statement_scans_a_table(empty, name):
    query = statements.statement(name, "sqlite")
    plan = empty.execute(f"EXPLAIN QUERY PLAN {query.sql}", [1] * len(query.parameters))
    aliases = {
        alias: table for table, alias in re.findall(r"(ledger_\w+) (?:AS )?(\w+)", query.sql)
    }
    scanned = re.findall(r"^SCAN (?:TABLE )?(\w+)", "\n".join(row[3] for row in plan), re.MULTILINE)
    tables = {aliases.get(each, each) for each in scanned}
    assert [each for each in tables if each.startswith("ledger_") and not SMALL.match(each)] == []


async def test_a_struct_that_does_not_match_its_statement_fails_the_test(connect, ledger_url):
    class Wrong(Struct):
        restored: float

    db = await connect(ledger_url)
    with pytest.raises(AssertionError, match="last_restore returns"):
        await db.fetch(Wrong, "last_restore")
