"""Connecting to PostgreSQL, and giving up quickly while it does not answer.

Senders wait 5 s, and a push that the ledger cannot take must reach the spool before that. A
server that refuses connections fails a call at once. One that has frozen or vanished fails the
first call after about 3 s, and later calls after a quarter of a second.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import asyncpg

from receiver.db.database import LOCK_TIMEOUT
from receiver.db.postgres_transaction import DRIVER_ERRORS, LEDGER_PLANS, PostgresConnection
from receiver.db.postgres_url import Host, PostgresUrl
from receiver.errors import LedgerUnavailable
from receiver.util.forks import keep_from_children

_STATEMENT_TIMEOUT = 10  # seconds without an answer, after which a connection counts as lost
_SLOW_TRANSACTION = 1.0  # after this long, find out whether the server is still there
_CONNECT_WAIT = 2.0
_CONNECT_WAIT_WHILE_SILENT = 0.25
# A wrong password, database, privilege or parameter.
_MISTAKES = ("28", "3D", "42", "22023")
# The ledger's schema goes last in the search path, so that users' unqualified names keep their
# meaning. The keepalives let the server free the locks of a replica whose machine has vanished.
_SESSION_SETTINGS = f"""
    SELECT set_config('search_path',
        concat_ws(', ', nullif(nullif(current_setting('search_path'), ''), '""'), '{{schema}}'),
        false);
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout';
    SET lock_timeout = '{LOCK_TIMEOUT:g}s';
    SET idle_in_transaction_session_timeout = '{_STATEMENT_TIMEOUT}s';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    {LEDGER_PLANS}
"""


class WrongConnectionSetting(LedgerUnavailable):
    """A mistake at start. Later it is an outage, since the server's side may be put right."""


class PostgresServer:
    """The hosts of one URL. The host that answered last is tried first."""

    def __init__(self, url: str, schema: str, program: str) -> None:
        self._schema = schema
        self._url = PostgresUrl(url, program)
        self._hosts = self._url.hosts
        self._attempt: asyncio.Task[PostgresConnection | LedgerUnavailable] | None = None
        self._is_silent = False
        self._probes: set[asyncio.Task[None]] = set()

    async def connect(self) -> PostgresConnection:
        """Try each host in turn, for as long as `connect_timeout` allows."""
        result = await self._try_hosts()
        if isinstance(result, LedgerUnavailable):
            raise result
        return result

    async def connect_quickly(self) -> PostgresConnection:
        """The same, but wait only briefly. The attempt goes on, and the next caller joins it."""
        if self._attempt and self._attempt.done() and not _is_open(self._attempt.result()):
            self._attempt = None
        while True:
            attempt = self._attempt = self._attempt or asyncio.create_task(self._try_hosts())
            wait = _CONNECT_WAIT_WHILE_SILENT if self._is_silent else _CONNECT_WAIT
            await asyncio.wait([attempt], timeout=wait)
            if not attempt.done():
                self._is_silent = True
                raise LedgerUnavailable("PostgreSQL: no answer")
            result = (
                LedgerUnavailable("the ledger is closed")
                if attempt.cancelled()
                else attempt.result()
            )
            if isinstance(result, LedgerUnavailable):
                raise LedgerUnavailable(str(result))
            if attempt is self._attempt:  # no other caller has taken this connection
                self._attempt = None
                return result

    @contextmanager
    def watching(self, connection: PostgresConnection) -> Iterator[None]:
        """End the connection if the block is slow and the server answers no new one either."""
        is_waiting = True

        async def probe() -> None:
            try:
                await close_connection(await self.connect_quickly())
            except LedgerUnavailable:
                if is_waiting and self._is_silent:
                    connection.terminate()

        def start_probe() -> None:
            task = asyncio.create_task(probe(), name="receiver.postgres.probe")
            self._probes.add(task)
            task.add_done_callback(self._probes.discard)

        timer = asyncio.get_running_loop().call_later(_SLOW_TRANSACTION, start_probe)
        try:
            yield
            self._is_silent = False
        finally:
            is_waiting = False
            timer.cancel()

    async def close(self) -> None:
        attempt, self._attempt = self._attempt, None
        tasks = [*self._probes, *([attempt] if attempt else [])]
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, asyncpg.Connection):
                result.terminate()

    async def _try_hosts(self) -> PostgresConnection | LedgerUnavailable:
        """The error is returned, since nobody may be waiting for this any more."""
        errors: list[Exception] = []
        for host in tuple(self._hosts):
            try:
                async with asyncio.timeout(self._url.connect_timeout):
                    connection = await self._open_connection(host)
            except (*DRIVER_ERRORS, ValueError) as error:
                errors.append(error)
            else:
                self._hosts.sort(key=host.__ne__)
                self._is_silent = False
                return connection
        self._is_silent = any(isinstance(error, TimeoutError) for error in errors)
        kind = WrongConnectionSetting if any(map(_is_mistake, errors)) else LedgerUnavailable
        return kind(f"PostgreSQL: {'; '.join(map(_describe, errors))}")

    async def _open_connection(self, host: Host) -> PostgresConnection:
        connection: PostgresConnection = await asyncpg.connect(
            timeout=self._url.connect_timeout,
            command_timeout=_STATEMENT_TIMEOUT,
            **self._url.arguments(host),
        )
        try:
            connected = connection._transport.get_extra_info("socket")  # type: ignore[attr-defined]
            keep_from_children(connected.fileno())
            self._url.configure(connected)
            await connection.execute(_SESSION_SETTINGS.format(schema=self._schema))
        except BaseException:
            connection.terminate()
            raise
        return connection


async def close_connection(connection: PostgresConnection) -> None:
    try:
        with suppress(*DRIVER_ERRORS):
            await connection.close(timeout=LOCK_TIMEOUT)
    finally:
        connection.terminate()


def _is_open(result: PostgresConnection | LedgerUnavailable) -> bool:
    return not (isinstance(result, LedgerUnavailable) or result.is_closed())


def _is_mistake(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return (error.sqlstate or "").startswith(_MISTAKES)
    return isinstance(error, ValueError)  # which includes a certificate that is not trusted


def _describe(error: Exception) -> str:
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "the server is a standby, or is not what target_session_attrs asks for"
    return str(error) or "no answer"
