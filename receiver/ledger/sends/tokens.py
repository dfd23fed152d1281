"""One-task tokens. The ledger keeps only their hashes."""

import secrets

from msgspec.structs import asdict

from receiver.db.database import Database, Transaction
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.protocol.digest import digest
from receiver.util.clock import Clock

_PREFIX = "a2rt_"


def new_token() -> str:
    return _PREFIX + secrets.token_urlsafe(24)


def is_one_task(token: str) -> bool:
    return token.startswith(_PREFIX)


def token_hash(token: str) -> str:
    return digest("token", token)  # a token is random and long, so a fast hash is enough


async def add_token(
    tx: Transaction,
    hashed: str,
    source: str,
    labels: TaskLabels,
    now: float,
    *,
    send: str | None = None,
) -> None:
    """The task that first arrives with the token gets `labels`, and is the task of `send`."""
    await tx.run("add_token", hash=hashed, source=source, send=send, now=now, **asdict(labels))


class Tokens:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._db = db
        self._clock = clock

    async def issue(
        self, source: str, *, labels: TaskLabels = NO_LABELS, send: str | None = None
    ) -> str:
        token, now = new_token(), self._clock.now()
        hashed = token_hash(token)
        await self._db.write(lambda tx: add_token(tx, hashed, source, labels, now, send=send))
        return token

    async def known_hash(self, source: str, hashed: str) -> bool:
        return bool(await self._db.values("token_exists", hash=hashed, source=source))
