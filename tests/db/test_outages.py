"""A ledger that cannot be written, is not ours, or is given statements that wreck a transaction."""

import asyncio
import fcntl
import resource
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.server.audit import is_settled, rows, run_states
from tests.server.load import post
from tests.support import artifact, encode, eventually, status

WAITS = """
    import asyncio, os
    from receiver import Receiver

    app = Receiver(schema="CREATE TABLE IF NOT EXISTS effects (what TEXT)")

    async def work(what, run):
        os.mkdir(f"started {what} {run.attempt}")
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
        os.mkdir(f"ended {what} {run.attempt}")

    @app.on_status("completed")
    async def writes(run):
        run.write_on_success("INSERT INTO effects VALUES ('written')")
        await work("writes", run)

    @app.on_status("failed", at_most_once=True)
    async def once(run):
        await work("once", run)
"""


@contextmanager
def full_disk(sidecar, ledger):
    """The sidecar may not make any file longer than its WAL is now."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("only Linux can limit another process")
    size = ledger.with_name("receiver.db-wal").stat().st_size
    before = resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (size, before[1]))
    yield
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def locked_by_a_program(sidecar, ledger):
    with closing(sqlite3.connect(ledger, timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def locked_by_a_command(sidecar, ledger):
    with open(f"{ledger}-write.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def marks(sidecar, word):
    return sorted(path.name for path in sidecar.folder.glob(f"{word} *"))


def ride_out(sidecar, ledger, trouble):
    sidecar.push(status("a", "completed"))
    sidecar.push(status("b", "failed"))
    eventually(lambda: len(marks(sidecar, "started")) == 2)

    async def knock():
        return await asyncio.gather(
            post(sidecar.port, encode(status("a", "completed"))),
            asyncio.to_thread(sidecar.push, artifact("new")),
            asyncio.to_thread(sidecar.http.get, "/readyz"),
        )

    with trouble:
        (sidecar.folder / "go").touch()
        eventually(lambda: len(marks(sidecar, "ended")) == 2)
        (duplicate, _), new, ready = asyncio.run(knock())
        assert (duplicate, new.status_code, ready.status_code) in ((202, 202, 503), (503, 503, 503))
        assert ("retry-after" in new.headers) == (new.status_code == 503)
        assert sidecar.http.get("/healthz").status_code == 200

    eventually(lambda: run_states(ledger) == {"succeeded": 2})
    assert sidecar.http.get("/readyz").status_code == 200
    # A push that reached the spool has been recorded from there.
    assert sidecar.push(artifact("new")).status_code == (200 if new.status_code == 202 else 202)
    assert marks(sidecar, "started") == ["started once 1", "started writes 1"]
    assert rows(ledger, "SELECT what FROM effects") == [("written",)]


@pytest.mark.parametrize("trouble", [full_disk, locked_by_a_program, locked_by_a_command])
def test_pushes_and_outcomes_wait_while_sqlite_cannot_commit(forked, tmp_path, trouble):
    sidecar, ledger = forked(WAITS), tmp_path / "receiver.db"
    ride_out(sidecar, ledger, trouble(sidecar, ledger))
    assert rows(ledger, "PRAGMA integrity_check") == [("ok",)]


def test_the_same_while_postgresql_reports_a_full_disk(forked, postgres, postgres_url):
    @contextmanager
    def refusing_writes():
        script = """
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE disk_full; END';
        """
        for table in ("tasks", "runs", "details"):
            script += f"""
                CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON a2a_receiver.ledger_{table}
                EXECUTE FUNCTION refuse();
            """
        postgres.sql(postgres_url, script)
        yield
        postgres.sql(postgres_url, "DROP FUNCTION refuse CASCADE")

    ride_out(forked(WAITS, ledger=postgres_url), postgres_url, refusing_writes())


WRECKS = """
    import asyncio, os
    from receiver import Receiver

    app = Receiver(schema='''
        CREATE TABLE IF NOT EXISTS effects (task TEXT PRIMARY KEY);
        CREATE TABLE IF NOT EXISTS orphans (
            task TEXT REFERENCES effects DEFERRABLE INITIALLY DEFERRED
        );
    ''')
    together = asyncio.Barrier(30)

    @app.on_status("completed", max_attempts=1)
    async def work(update, run):
        run.write_on_success("INSERT INTO effects VALUES (?)", [update.task_id])
        if update.task_id.startswith("rollback"):
            run.write_on_success("INSERT OR ROLLBACK INTO effects VALUES (?)", [update.task_id])
        if update.task_id.startswith("orphan"):
            run.write_on_success("INSERT INTO orphans VALUES ('nobody')")
        await together.wait()
"""


def test_a_statement_that_takes_its_transaction_down_harms_only_its_run(forked, ledger_url):
    sidecar = forked(WRECKS, ledger=ledger_url)
    tasks = [f"{kind}{n}" for n in range(10) for kind in ("good", "rollback", "orphan")]
    bystanders = []

    async def send(payload):
        code, _ = await post(sidecar.port, encode(payload))
        assert code == 202

    async def keep_delivering(until):
        while not until.done():
            bystanders.append(f"bystander{len(bystanders)}")
            await send(artifact(bystanders[-1]))

    async def handle():
        await asyncio.gather(*(send(status(task)) for task in tasks))
        await asyncio.to_thread(eventually, lambda: is_settled(ledger_url))

    async def both():
        handling = asyncio.create_task(handle())
        await asyncio.gather(handling, *(keep_delivering(handling) for _ in range(4)))

    asyncio.run(both())
    assert sorted(rows(ledger_url, "SELECT * FROM effects")) == [(task,) for task in tasks[::3]]
    assert rows(ledger_url, "SELECT * FROM orphans") == []
    assert run_states(ledger_url) == {"succeeded": 10, "failed": 20}
    assert rows(ledger_url, "SELECT max(attempt) FROM ledger_runs") == [(1,)]
    stored = {task for (task,) in rows(ledger_url, "SELECT task_id FROM ledger_tasks")}
    assert stored == {*tasks, *bystanders}


def newer(path, forked):
    assert forked().stop() == 0
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 999")


def somebody_elses(path, forked):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE precious (data)")


def no_database(path, forked):
    path.write_text("Dear diary,\n" * 100)


@pytest.mark.parametrize(
    ("make", "said"),
    [(newer, "newer"), (somebody_elses, "not an a2a"), (no_database, "not an a2a")],
)
def test_a_file_that_is_not_ours_is_refused_untouched(forked, tmp_path, make, said):
    path = tmp_path / "receiver.db"
    make(path, forked)
    before = path.read_bytes(), path.stat().st_mtime_ns
    sidecar = forked(wait=False)
    assert sidecar.process.wait(60) == 2
    assert said in sidecar.output
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("table", "said"), [("ledger_version", "newer"), ("precious", "not an a2a")]
)
def test_a_schema_that_is_not_ours_is_refused_untouched(
    forked, postgres, postgres_url, table, said
):
    script = f"CREATE SCHEMA a2a_receiver CREATE TABLE {table} (version BIGINT DEFAULT 999);"
    postgres.sql(postgres_url, f"{script} INSERT INTO a2a_receiver.{table} DEFAULT VALUES")
    sidecar = forked(ledger=postgres_url, wait=False)
    assert sidecar.process.wait(60) == 2
    assert said in sidecar.output
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'a2a_receiver'"
    assert postgres.sql(postgres_url, tables) == [table]
    assert postgres.sql(postgres_url, f"TABLE a2a_receiver.{table}") == ["999"]
