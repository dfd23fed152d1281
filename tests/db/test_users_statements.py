"""A user's statement that gives the error of an outage fails its own attempt, and no other."""

import asyncio

import pytest

from receiver import Receiver
from tests.opened import open_app
from tests.support import status, until


async def outcomes(url, schema, statement):
    app, together = (
        Receiver(schema=f"CREATE TABLE effects (task TEXT); {schema}"),
        asyncio.Barrier(3),
    )

    @app.on_status("completed", max_attempts=1)
    async def work(update, run):
        run.write_on_success("INSERT INTO effects VALUES (?)", [update.task_id])
        if update.task_id == "guilty":
            run.write_on_success(statement)
        await together.wait()

    async with open_app(app, url) as r:
        await asyncio.gather(*(r.push(status(task)) for task in ("before", "guilty", "after")))
        await until(lambda: len(r.finished) == 3)
        runs = (await r.ledger.reports.runs()).items
    return {run.task_id: (run.state, run.attempt) for run in runs}


ALONE = {"before": ("succeeded", 1), "guilty": ("failed", 1), "after": ("succeeded", 1)}


@pytest.mark.parametrize(
    ("schema", "statement"),
    [
        pytest.param(
            "CREATE VIRTUAL TABLE search USING fts5(body, content='')",
            "INSERT INTO search(search, rowid, body) VALUES ('delete', 1, 'x')",
            id="corrupt",
        ),
        pytest.param(
            "CREATE TABLE numbered (id INTEGER PRIMARY KEY AUTOINCREMENT);"
            "INSERT INTO numbered VALUES (9223372036854775807)",
            "INSERT INTO numbered DEFAULT VALUES",
            id="full",
        ),
    ],
)
async def test_on_sqlite(tmp_path, schema, statement):
    assert await outcomes(str(tmp_path / "receiver.db"), schema, statement) == ALONE


@pytest.mark.parametrize("when", ["", "DEFERRABLE INITIALLY DEFERRED"])
@pytest.mark.parametrize("code", ["53100", "57P01", "XX001", "25006"])
async def test_on_postgresql(postgres_url, code, when):
    schema = f"""CREATE TABLE fragile (id INT);
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE SQLSTATE '{code}'; END $$;
        CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON fragile {when}
        FOR EACH ROW EXECUTE FUNCTION fail()"""
    assert await outcomes(postgres_url, schema, "INSERT INTO fragile VALUES (1)") == ALONE
