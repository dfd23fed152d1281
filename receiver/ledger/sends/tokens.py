"""One-task tokens. The ledger keeps only their hashes."""

import secrets
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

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


class Token(Struct, frozen=True):
    """The task that first arrives with the token gets `labels`, and is the task of `send`."""

    hash: str
    source: str
    labels: TaskLabels
    send: str | None


async def add_tokens(tx: Transaction, tokens: Iterable[Token], now: float) -> None:
    rows = [(each.hash, each.source, each.send, *astuple(each.labels)) for each in tokens]
    await tx.run("add_tokens", tokens=rows, now=now)


class Tokens:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._db = db
        self._clock = clock

    async def issue(
        self, source: str, *, labels: TaskLabels = NO_LABELS, send: str | None = None
    ) -> str:
        token, now = new_token(), self._clock.now()
        stored = Token(token_hash(token), source, labels, send)
        await self._db.write(lambda tx: add_tokens(tx, [stored], now))
        return token

    async def known_hash(self, source: str, hashed: str) -> bool:
        return bool(await self._db.values("token_exists", hash=hashed, source=source))
