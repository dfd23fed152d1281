"""Finding a PostgreSQL server from its URL, and losing it."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing, suppress

import pytest

from receiver import Receiver
from receiver.errors import CommitUnknown, LedgerDamaged, LedgerUnavailable
from tests.opened import open_app
from tests.ports import free_port
from tests.postgres import Cluster, find_programs
from tests.server.forked import forked_cli
from tests.support import status, until

asyncpg = pytest.importorskip("asyncpg")


class Standby(Cluster):
    """A streaming replica of the server behind a URL."""

    def __init__(self, primary_url):
        super().__init__(find_programs(), fsync=False)
        self._primary_url = primary_url

    def __enter__(self):
        self._run("pg_basebackup", "-d", self._primary_url, "-D", self._data, "-R", "-N", "-cfast")
        with (self._data / "postgresql.conf").open("a") as conf:
            conf.write(f"port = {self.port}\n")
        self.start()
        return self

    def promote(self):
        self._run("pg_ctl", "promote", "-w", "-D", self._data)


def with_ports(url, *ports):
    start, _, rest = url.partition("@")
    return f"{start}@{','.join(f'127.0.0.1:{port}' for port in ports)}/{rest.partition('/')[2]}"


async def pushed(r, payload):
    """The result of a push that is repeated until the ledger takes it."""

    async def attempt():
        with suppress(LedgerUnavailable):
            return (await r.push(payload)).result

    return await until(attempt)


async def test_several_hosts_lead_to_the_primary_before_and_after_a_failover(
    postgres, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # where the spool is made
    # A server of its own, because a base backup copies every database.
    with (
        Cluster(find_programs(), fsync=False) as primary,
        Standby(url := primary.create_database()) as standby,
    ):
        standby_url = with_ports(url, standby.port)
        both = with_ports(url, standby.port, primary.port)
        async with open_app(Receiver(), both, dispatch=False) as r:
            assert (await r.push(status("a"))).result == "accepted"
            position = primary.sql(url, "SELECT pg_current_wal_lsn()")[0]
            replayed = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
            await until(lambda: standby.sql(standby_url, replayed) == ["t"])

            async with open_app(Receiver(), standby_url, dispatch=False) as reader:
                assert (await reader.ledger.reports.summary()).tasks == 1
                assert "read-only" in await reader.ledger.health.probe()

            primary.stop("immediate")
            with pytest.raises(LedgerUnavailable, match="standby"):
                async with open_app(Receiver(), both, dispatch=False):
                    pass
            standby.promote()
            assert await pushed(r, status("a")) == "duplicate"
            assert await pushed(r, status("b")) == "accepted"
            assert (await r.ledger.reports.summary()).tasks == 2
            assert await r.ledger.restores.last() is None


async def test_a_host_that_never_answers_is_passed_over(connect, postgres, postgres_url):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = with_ports(postgres_url, silent.getsockname()[1], postgres.port)
        db = await connect(f"{url}?connect_timeout=1")
        assert await db.values("report_size")


def test_a_start_while_the_server_is_down_exits_with_1(tmp_path):
    (tmp_path / "handlers.py").write_text("from receiver import Receiver\napp = Receiver()")
    url = f"postgresql://receiver@127.0.0.1:{free_port()}/shop"
    done = forked_cli("serve", "--ledger", url, "--port", "0", "--admin-port", "0", cwd=tmp_path)
    assert (done.returncode, "cannot open the ledger" in done.stderr) == (1, True), done.stderr


async def test_a_connection_that_is_lost_in_a_commit_leaves_it_unknown(connect, postgres_url):
    db = await connect(postgres_url)
    end = "SELECT pg_terminate_backend(pg_backend_pid())"
    await db.apply_schema(
        f"""CREATE TABLE effects (n INT);
        CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM ({end}); PERFORM pg_sleep(60); END';
        CREATE CONSTRAINT TRIGGER die AFTER INSERT ON effects INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION die()"""
    )
    for sql, kind in ((end, LedgerUnavailable), ("INSERT INTO effects VALUES (1)", CommitUnknown)):
        with pytest.raises(LedgerUnavailable) as raised:
            await db.write(lambda tx, sql=sql: tx.run_users(sql, ()))
        assert type(raised.value) is kind


async def test_a_damaged_page_is_found_and_fails_only_what_meets_it(postgres, postgres_url):
    async with open_app(Receiver(), postgres_url, dispatch=False) as r:
        await r.push(b"not JSON")
    [file] = postgres.sql(
        postgres_url, "SELECT pg_relation_filepath('a2a_receiver.ledger_refused')"
    )
    postgres.stop()
    (postgres._data / file).write_bytes(b"\xff" * 8192)
    postgres.start()
    async with open_app(Receiver(), postgres_url, dispatch=False) as r:
        [problem] = await r.ledger.integrity.check()
        assert problem.startswith("ledger_refused: invalid page")
        with pytest.raises(LedgerDamaged):
            await r.ledger.reports.refused()
        assert (await r.push(status())).result == "accepted"


@asynccontextmanager
async def relay(port, passing):
    """A port that leads to `port`, and holds all bytes back while `passing` is not set."""
    sessions = []

    async def carry(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(65536):
                await passing.wait()
                writer.write(data)

    async def session(reader, writer):
        sessions.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(session, "127.0.0.1", 0) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            passing.set()
            await asyncio.gather(*sessions)


async def test_a_server_that_falls_silent_fails_calls_before_any_statement_times_out(
    postgres, postgres_url, monkeypatch
):
    monkeypatch.setattr("receiver.db.postgres_server._STATEMENT_TIMEOUT", 3600)
    passing = asyncio.Event()
    passing.set()
    async with relay(postgres.port, passing) as port:
        url = with_ports(postgres_url, port) + "?connect_timeout=3600"
        async with open_app(Receiver(), url, dispatch=False) as r:
            await r.push(status("a"))
            await r.ledger.reports.summary()
            for wait in ("_SLOW_TRANSACTION", "_CONNECT_WAIT"):
                monkeypatch.setattr(f"receiver.db.postgres_server.{wait}", 0.25)
            passing.clear()
            for _ in range(2):  # on the connections that were open, and then without any
                calls = r.push(status("b")), r.ledger.reports.summary()
                for error in await asyncio.gather(*calls, return_exceptions=True):
                    assert isinstance(error, LedgerUnavailable)
            passing.set()
            assert await pushed(r, status("b")) == "accepted"
