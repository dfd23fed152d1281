"""Announcements between the processes that share a PostgreSQL ledger, by LISTEN and NOTIFY.

A commit that notifies takes a lock on the whole server. So each listener holds a shared advisory
lock, and a writer notifies only when it finds that another session holds that lock.
"""

import textwrap
from collections.abc import Collection

import asyncpg

from receiver.db.changes import Changes, decode_topics, encode_topics
from receiver.db.database import Schema

_LISTENERS = 2  # beside OWNERS and ROLES
_LONGEST_PAYLOAD = 7900  # PostgreSQL takes less than 8,000 bytes


def notify_statement(schema: Schema, topics: Collection[str]) -> str:
    """SQL to send in front of COMMIT, in the same round trip."""
    if not topics:
        return ""
    text = encode_topics(topics)
    payloads = [text]
    if len(text) > _LONGEST_PAYLOAD:
        payloads = textwrap.wrap(text, _LONGEST_PAYLOAD, break_on_hyphens=False)
    calls = ", ".join(f"pg_notify('{schema.name}_changes', '{payload}')" for payload in payloads)
    listeners = schema.application_id + _LISTENERS
    return f"SELECT {calls} WHERE NOT pg_try_advisory_xact_lock({listeners}, 0);"


async def listen_on(
    connection: "asyncpg.Connection[asyncpg.Record]", schema: Schema, changes: Changes
) -> None:
    """Deliver other sessions' topics for as long as the connection lasts."""
    own_pid = connection.get_server_pid()

    def notified(_connection: object, pid: int, _channel: str, payload: object) -> None:
        if pid != own_pid:
            changes.deliver(decode_topics(str(payload)))

    await connection.add_listener(f"{schema.name}_changes", notified)
    # This waits for the commits that found no listener, so deliver_all comes after them.
    listeners = schema.application_id + _LISTENERS
    await connection.execute(f"SELECT pg_advisory_lock_shared({listeners}, 0)")
    changes.deliver_all()
