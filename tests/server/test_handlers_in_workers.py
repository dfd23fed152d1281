"""What a handler could do inside the sidecar, it can do in a worker."""

import pytest

from tests.server.audit import rows, run_states
from tests.server.watching import PRELUDE, outcomes, worker_pids
from tests.support import eventually, status

VALUES = """
    import array, datetime as dt, decimal, enum, ipaddress, os, sqlite3, uuid, zoneinfo
    from receiver import Receiver

    with open("importers", "a") as importers:
        print(os.getpid(), file=importers)

    class Colour(str, enum.Enum):
        RED = "red"

    class Size(enum.IntEnum):
        LARGE = 3

    class Money(decimal.Decimal):
        pass

    class Zone(dt.tzinfo):
        def utcoffset(self, moment):
            return dt.timedelta(hours=2)

    class Point:
        def __conform__(self, protocol):
            return "1;2"

    class Unknown:
        pass

    sqlite3.register_adapter(Money, lambda money: f"${money}")
    sqlite3.register_adapter(uuid.UUID, lambda value: value.bytes)
    sqlite3.register_adapter(dt.datetime, dt.datetime.isoformat)
    sqlite3.register_adapter(complex, lambda value: 1 / 0)
    noon = dt.datetime(2026, 5, 4, 12, tzinfo=Zone())

    app = Receiver(schema="CREATE TABLE IF NOT EXISTS kept (name TEXT, value TEXT)")

    @app.on_status(max_attempts=1, timeout=type('Seconds', (float,), {})(60))
    async def write(update, run):
        values = {"name": update.task_id, "value": eval(update.task_id), "unused": Unknown()}
        run.write_on_success(f"INSERT INTO kept VALUES (:name, {update.metadata['sql']})", values)
"""
# An expression, the SQL that takes it, and what is stored. None: the attempt fails.
FOR_SQLITE = [
    ("Colour.RED", "quote(:value)", "'red'"),
    ("Size.LARGE", "quote(:value)", "3"),
    ("Money('1.50')", "quote(:value)", "'$1.50'"),
    ("uuid.UUID(int=1)", "hex(:value)", f"{1:032}"),
    ("noon", "quote(:value)", "'2026-05-04T12:00:00+02:00'"),
    ("Point()", "quote(:value)", "'1;2'"),
    ("bytearray(b'ab')", "quote(:value)", "X'6162'"),
    ("array.array('B', [1])", "quote(:value)", "X'01'"),
    ("None", "quote(:value)", "NULL"),
    ("2**64", ":value", None),
    ("decimal.Decimal(1)", ":value", None),
    ("1j", ":value", None),
]
FOR_POSTGRESQL = [
    ("Colour.RED", ":value", "red"),
    ("Size.LARGE", "CAST(:value AS int)", "3"),
    ("Money('1.50')", "CAST(:value AS numeric)", "1.50"),
    ("uuid.UUID(int=1)", "CAST(:value AS uuid)", "00000000-0000-0000-0000-000000000001"),
    ("noon", "CAST(:value AS timestamptz) AT TIME ZONE 'UTC'", "2026-05-04 10:00:00"),
    ("noon.replace(tzinfo=None)", "CAST(:value AS timestamp)", "2026-05-04 12:00:00"),
    ("noon.date()", "CAST(:value AS date)", "2026-05-04"),
    ("noon.timetz()", "CAST(:value AS timetz)", "12:00:00+02"),
    ("dt.timedelta(days=1)", "CAST(:value AS interval)", "1 day"),
    ("bytearray(b'ab')", "CAST(:value AS bytea)", "\\x6162"),
    ("[Colour.RED, None]", "CAST(:value AS text[])", "{red,NULL}"),
    ("ipaddress.ip_interface('10.0.0.1/8')", "CAST(:value AS inet)", "10.0.0.1/8"),
    ("__import__('asyncpg').Range(1, Size.LARGE)", "CAST(:value AS int4range)", "[1,3)"),
    ("True", "CAST(:value AS bool)", "true"),
    ("Unknown()", ":value", None),
]


@pytest.mark.parametrize("workers", [0, 1])
def test_parameters_are_stored_alike_with_and_without_workers(forked, ledger_url, workers):
    cases = FOR_POSTGRESQL if "://" in ledger_url else FOR_SQLITE
    sidecar = forked(VALUES, ledger=ledger_url, args=["--workers", workers])
    for expression, sql, _ in cases:
        sidecar.push(status(expression, metadata={"sql": sql}))
    expected = {name: ("failed" if kept is None else "succeeded", 1) for name, _, kept in cases}
    eventually(lambda: run_states(ledger_url).keys() <= {"succeeded", "failed"})
    assert outcomes(ledger_url) == expected
    stored = dict(rows(ledger_url, "SELECT name, value FROM kept"))
    assert stored == {name: kept for name, _, kept in cases if kept is not None}
    importers = worker_pids(sidecar) if workers else {sidecar.process.pid}
    assert set(map(int, sidecar.lines("importers"))) == importers


def test_resources_app_calls_prints_logs_and_metrics(forked, ledger_url, tmp_path):
    handlers = """
    import logging, sys
    from receiver import Receiver

    async def lifespan():
        yield "pool"
        print("left the lifespan")

    app = Receiver(lifespan=lifespan)

    @app.on_status()
    async def work(task, run, resources):
        same = await app.get_task(task.id)
        config = await app.push_config()
        print("printed", resources, same.state, config["url"], sys.argv[1])
        heavy = {"litestar", "uvicorn", "granian", "httptools"} & set(sys.modules)
        run.log.info("own.event", heavy=sorted(heavy))
        logging.getLogger("shop").warning("from the standard library")
    """
    new_interpreter = {"PYTHONPATH": tmp_path}
    sidecar = forked(handlers, ledger=ledger_url, env=new_interpreter)
    sidecar.push(status())
    eventually(lambda: sidecar.events("run.succeeded"))
    assert f"printed pool completed {sidecar.url}/push serve\n" in sidecar.output
    metrics = sidecar.http.get(f"{sidecar.admin_url}/metrics").text
    assert 'receiver_runs_total{handler="work",outcome="succeeded"} 1.0' in metrics
    assert 'receiver_handler_seconds_count{handler="work"} 1.0' in metrics

    assert sidecar.stop() == 0
    (event,) = sidecar.events("own.event")
    assert (event["handler"], event["task"], event["heavy"]) == ("work", "t1", [])
    assert sidecar.events("from the standard library")[0]["logger"] == "shop"
    assert "left the lifespan" in sidecar.output


def test_lone_surrogates_and_large_payloads_cross_to_the_worker_and_back(forked):
    sidecar = forked(f"""{PRELUDE}
    @app.on_status(max_attempts=1)
    async def work(update):
        raise ValueError(f"{{update.task_id}} {{len(update.metadata['padding'])}}")
    """)
    sidecar.push(status("half \ud83d", metadata={"padding": "x" * 3_000_000}))
    (event,) = eventually(lambda: sidecar.events("run.failed"))
    assert event["error"] == "ValueError: half \ud83d 3000000"


def test_what_the_module_sets_up_on_import_holds_for_the_sidecar(forked, tmp_path):
    (tmp_path / "other.toml").write_text('[sources.shop]\ntokens = ["env:SHOP_TOKEN"]')
    (tmp_path / "data").mkdir()
    sidecar = forked("""
    import asyncio, os
    from receiver import Receiver

    asyncio.run(asyncio.sleep(0))
    os.environ["SHOP_TOKEN"] = "from-dotenv"
    os.chdir("data")
    app = Receiver(ledger="named.db", config="../other.toml")
    app.on_status(name="work")(lambda: None)
    """)
    assert sidecar.push(status(), source="shop", token="from-dotenv").status_code == 202
    eventually(lambda: run_states(tmp_path / "data/named.db") == {"succeeded": 1})


def test_the_apps_own_settings_file_can_ask_for_no_workers(forked, tmp_path):
    (tmp_path / "other.toml").write_text("workers = 0")
    sidecar = forked("from receiver import Receiver\napp = Receiver(config='other.toml')")
    assert not worker_pids(sidecar)
    assert sidecar.stop() == 0


def test_a_process_pool_that_a_handler_ends_does_not_stop_its_worker(forked, tmp_path):
    sidecar = forked(f"""{PRELUDE}
    import multiprocessing

    @app.on_status()
    def work():
        started = multiprocessing.get_context("fork").Event()
        child = multiprocessing.get_context("fork").Process(target=lambda: started.set() or block())
        child.start()
        started.wait()
        child.terminate()
        child.join()
        note(child.exitcode)
    """)
    before = worker_pids(sidecar)
    for done, task in enumerate("ab", 1):
        sidecar.push(status(task))
        eventually(lambda: run_states(tmp_path / "receiver.db") == {"succeeded": done})  # noqa: B023
    assert sidecar.lines("ran") == ["-15", "-15"]
    assert worker_pids(sidecar) == before
