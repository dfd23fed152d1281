"""Sends in a caller's own PostgreSQL transaction: storing one, and taking them into the outbox."""

import json
from typing import Any, Unpack

from msgspec.structs import replace

from receiver.agents import calls
from receiver.agents.calls import SendOptions
from receiver.errors import ReceiverError, SetupError
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.enqueued import Checked, Enqueued
from receiver.ledger.sends.model import NewSend, Send, SendState, send_key
from receiver.ledger.sends.outbox import key_conflict
from receiver.protocol.digest import digest
from receiver.protocol.jsontext import loads
from receiver.protocol.model import Content
from receiver.protocol.parts import to_parts
from receiver.settings import Settings, Source

_INSTEAD = (
    "Leave it out, and enqueue after the commit. In Django: "
    "transaction.on_commit(lambda: app.sync.enqueue(...))"
)
# They return a row or none, which is the same under any row factory.
_IS_DATABASE = """SELECT 1
WHERE concat(current_database(), ' ', date_part('epoch', pg_postmaster_start_time())) = %s"""
_ENQUEUE = "SELECT 1 WHERE a2a_receiver.try_enqueue(%s, %s)"


async def check_send(
    settings: Settings, ledger: Ledger, content: Content, key: str, **options: Unpack[SendOptions]
) -> NewSend:
    """Raise what `enqueue` would, and store nothing."""
    new = calls.new_send(settings, ledger.clock.now(), content, key, **options)
    known = await ledger.sends.get(new.key)
    if known and known.state != SendState.REFUSED and known.content != new.content:
        raise key_conflict(key)
    return new


async def database_of(ledger: Ledger) -> str:
    if ledger.db.dialect != "postgresql":
        raise SetupError(f"connection= needs a PostgreSQL ledger, and this is SQLite. {_INSTEAD}")
    return str((await ledger.db.values("database_identity"))[0])


def require_connection(connection: Any) -> None:
    is_psycopgs = hasattr(connection, "pgconn") and hasattr(connection, "__enter__")
    if not (is_psycopgs or hasattr(connection, "on_commit")):
        raise SetupError(
            "connection= takes Django's connection, or a synchronous one of psycopg 3, not "
            f"{type(connection).__name__}. Any other can run `select a2a_receiver.enqueue(JSON)`"
        )


def store_in_transaction(
    connection: Any, database: str, new: NewSend, content: Content, options: SendOptions
) -> None:
    """What this raises itself leaves the caller's transaction usable."""
    parts = [part.to_dict() for part in to_parts(content)]
    document = json.dumps({"content": parts, "key": new.name, **options}, default=dict)

    def holds(sql: str, *values: str | None) -> bool:
        with connection.cursor() as cursor:
            cursor.execute(sql, values)
            return cursor.fetchone() is not None

    is_postgres = getattr(connection, "vendor", "postgresql") == "postgresql"
    if not (is_postgres and holds(_IS_DATABASE, database)):
        raise SetupError(f"connection= leads to another database than the ledger's. {_INSTEAD}")
    if not holds(_ENQUEUE, document, new.traceparent):
        raise key_conflict(new.name)


async def take_enqueued(
    settings: Settings, ledger: Ledger, source: str, name: str | None = None
) -> bool:
    """Move some of a source's rows, or those of one key, into the outbox. False: there were none.

    Rows of a source that has no agent here are taken too, once they have waited for a while.
    """
    known = [name for name, each in settings.sources.items() if each.agent]
    if rows := await ledger.enqueued.next(source if source in known else None, name, known):
        await ledger.enqueued.move([_check(settings, row) for row in rows])
    return bool(rows)


async def find_send(settings: Settings, ledger: Ledger, source: str, name: str) -> Send:
    """The send under a caller's key, even if no scheduler has taken it into the outbox yet."""
    await take_enqueued(settings, ledger, source, name)
    if (send := await ledger.sends.get(send_key(source, name))) is None:
        raise ReceiverError(
            f"the ledger has no send {name!r}. It was pruned, or its transaction has not been "
            "committed"
        )
    return send


def _check(settings: Settings, row: Enqueued) -> Checked:
    error = None
    try:
        calls.require_agent(settings, row.source)
    except SetupError as unknown:
        # Another app on this ledger may have the source. If not, `resend` works once this one has.
        error = None if row.is_known_to_ledger else str(unknown)
        settings = replace(settings, sources={row.source: Source(agent="http://agent.invalid")})
    try:
        given = {name: value for name, value in loads(row.request).items() if value is not None}
        content, key, _ = given.pop("content"), given.pop("key"), given.pop("queue", None)
        new = calls.new_send(settings, row.enqueued_at, content, key, **given)
    except ReceiverError as invalid:
        error = str(invalid)
        new = NewSend(
            key=send_key(row.source, row.name),
            name=row.name,
            source=row.source,
            content=digest(row.enqueued_content),
            ref=row.ref,
            topic=row.topic,
            request="",
        )
    return Checked(row, replace(new, traceparent=row.traceparent), error)
