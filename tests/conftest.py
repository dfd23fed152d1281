import asyncio
import gc
import importlib.util
import inspect
import os
import threading
from contextlib import ExitStack

import pytest
import structlog

from tests.cli.project import Project
from tests.db.columns import checking_columns
from tests.postgres import Cluster, find_programs
from tests.server.forked import Forked
from tests.support import Sidecar, unavailable


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("RECEIVER_") and not name.startswith("RECEIVER_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """`capture_logs` leaves structlog marked as configured, which moves our events to stdout."""
    structlog.reset_defaults()


@pytest.fixture(autouse=True, scope="session")
def columns_match_their_structs():
    with checking_columns():
        yield


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Fail a test that leaves a thread or a task behind. A leaked socket warns, and so fails."""
    before = set(threading.enumerate())

    def check_threads():
        for thread in set(threading.enumerate()) - before:
            thread.join(5)
            assert not thread.is_alive(), f"the test left the thread {thread.name} behind"

    # The loop is made later and so closed earlier, together with its executor's threads.
    request.addfinalizer(check_threads)


@pytest.fixture
async def no_leaked_tasks():
    yield
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, left = await asyncio.wait(others, timeout=2)
        assert not left, f"the test left tasks behind: {left}"


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all tests and the libraries that they import


def pytest_collection_modifyitems(items):
    for item in items:
        if inspect.iscoroutinefunction(getattr(item, "function", None)):
            names = item.fixturenames
            if "no_leaked_tasks" not in names:
                names.insert(names.index("no_leaks") + 1, "no_leaked_tasks")


@pytest.fixture
def sidecar(tmp_path):
    """Call it with Sidecar's arguments for a started one in tmp_path, which ends with the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Sidecar(tmp_path, *args, **options))


@pytest.fixture(scope="session")
def postgres():
    """The cluster behind `postgres_url`, for tests that stop or restart it."""
    programs = find_programs()
    if programs is None:
        unavailable("PostgreSQL's server programs (initdb) are not installed")
    if importlib.util.find_spec("asyncpg") is None:
        unavailable("the extra a2a-receiver[postgres] is not installed")
    # After a crash, a cluster with fsync would sync the databases of all earlier tests.
    with Cluster(programs, fsync=False) as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres):
    if not postgres.running:
        postgres.start()
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger_url(request, tmp_path):
    """The `ledger` setting of an empty ledger, once for each database."""
    if request.param == "sqlite":
        return str(tmp_path / "receiver.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def forked(tmp_path):
    """Like `sidecar`, but quick to start. With `wait=False` it may not be answering yet."""
    with ExitStack() as stack:

        def start(*args, wait=True, **options):
            sidecar = Forked(tmp_path, *args, **options)
            stack.callback(sidecar.close)
            return sidecar.start(wait=wait)

        yield start


@pytest.fixture
def project(tmp_path):
    """On the default ledger."""
    with Project(tmp_path) as made:
        yield made


@pytest.fixture
def either(tmp_path, ledger_url):
    """On each database in turn."""
    with Project(tmp_path, RECEIVER_LEDGER=ledger_url) as made:
        yield made
