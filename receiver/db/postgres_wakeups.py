"""Announcements between the processes that share a PostgreSQL ledger, by LISTEN and NOTIFY.

A commit that notifies takes a lock on the whole server. So each listener holds a shared advisory
lock, and a writer notifies only when it finds that another session holds that lock.
"""

import textwrap
from collections.abc import Collection

import asyncpg

from receiver.db.changes import Changes, decode_topics, encode_topics

_LISTENERS = 0x41324154  # the first key of the lock, beside OWNERS and ROLES
_CHANNEL = "a2a_receiver_changes"
_LONGEST_PAYLOAD = 7900  # PostgreSQL takes less than 8,000 bytes


def notify_statement(topics: Collection[str]) -> str:
    """SQL to send in front of COMMIT, in the same round trip."""
    if not topics:
        return ""
    text = encode_topics(topics)
    payloads = [text]
    if len(text) > _LONGEST_PAYLOAD:
        payloads = textwrap.wrap(text, _LONGEST_PAYLOAD, break_on_hyphens=False)
    calls = ", ".join(f"pg_notify('{_CHANNEL}', '{payload}')" for payload in payloads)
    return f"SELECT {calls} WHERE NOT pg_try_advisory_xact_lock({_LISTENERS}, 0);"


async def listen_on(connection: "asyncpg.Connection[asyncpg.Record]", changes: Changes) -> None:
    """Deliver other sessions' topics for as long as the connection lasts."""
    own_pid = connection.get_server_pid()

    def notified(_connection: object, pid: int, _channel: str, payload: object) -> None:
        if pid != own_pid:
            changes.deliver(decode_topics(str(payload)))

    await connection.add_listener(_CHANNEL, notified)
    # This waits for the commits that found no listener, so deliver_all comes after them.
    await connection.execute(f"SELECT pg_advisory_lock_shared({_LISTENERS}, 0)")
    changes.deliver_all()
