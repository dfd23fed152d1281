"""One-task tokens. The ledger keeps only their hashes."""

import secrets

from receiver.ledger.store import Store
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.protocol.digest import digest

_PREFIX = "a2rt_"


def is_one_task(token: str) -> bool:
    return token.startswith(_PREFIX)


def token_hash(token: str) -> str:
    return digest("token", token)  # a token is random and long, so a fast hash is enough


class Tokens(Store):
    """Issues and looks up one-task tokens."""

    async def issue(
        self,
        source: str,
        *,
        labels: TaskLabels = NO_LABELS,
        ref: str | None = None,
        send: str | None = None,
    ) -> str:
        """Make a token. The task that first arrives with it gets `labels`, or just `ref`.

        `send` is the key of the send that the token is made for.
        """
        token = _PREFIX + secrets.token_urlsafe(24)
        row = {
            "hash": token_hash(token),
            "source": source,
            "send": send,
            "ref": labels.ref if ref is None else ref,
            "topic": labels.topic,
            "deadline_at": labels.deadline_at,
            "traceparent": labels.traceparent,
            "account": labels.account,
        }
        await self._db.write(lambda tx: tx.run("add_token", now=self._clock.now(), **row))
        return token

    async def known_hash(self, source: str, hashed: str) -> bool:
        return bool(await self._db.values("token_exists", hash=hashed, source=source))
