"""One-task tokens. The ledger keeps only their hashes."""

import secrets

from receiver.db.text import escape
from receiver.ledger.store import Store
from receiver.protocol.digest import digest

_PREFIX = "a2rt_"


def is_one_task(token: str) -> bool:
    return token.startswith(_PREFIX)


def token_hash(token: str) -> str:
    return digest("token", token)  # a token is random and long, so a fast hash is enough


class Tokens(Store):
    """Issues and looks up one-task tokens."""

    async def issue(self, source: str, *, ref: str | None = None, send: str | None = None) -> str:
        token = _PREFIX + secrets.token_urlsafe(24)
        row = {"hash": token_hash(token), "source": source, "ref": escape(ref), "send": send}
        await self._db.write(lambda tx: tx.run("add_token", now=self._clock.now(), **row))
        return token

    async def known(self, source: str, token: str) -> bool:
        return bool(await self._db.query("token_exists", hash=token_hash(token), source=source))
