"""One-task tokens. The ledger keeps only their hashes."""

import secrets

from receiver.ledger.ledger import Ledger
from receiver.ledger.text import escape
from receiver.protocol.digest import digest

_PREFIX = "a2rt_"


def is_one_task(token: str) -> bool:
    return token.startswith(_PREFIX)


def token_hash(token: str) -> str:
    return digest("token", token)  # a token is random and long, so a fast hash is enough


async def issue(
    ledger: Ledger, source: str, *, ref: str | None = None, send: str | None = None
) -> str:
    token = _PREFIX + secrets.token_urlsafe(24)
    row = {"hash": token_hash(token), "source": source, "ref": escape(ref), "send": send}
    await ledger.db.write(lambda tx: tx.run("add_token", now=ledger.clock.now(), **row))
    return token


async def known(ledger: Ledger, source: str, token: str) -> bool:
    return bool(await ledger.db.query("token_exists", hash=token_hash(token), source=source))
