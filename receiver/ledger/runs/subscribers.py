"""Which handlers get a run for an update.

Each dispatcher stores its handlers in the ledger. So a process that does not import a handler,
such as a script or an older replica, still creates that handler's runs.
"""

from collections.abc import Sequence
from functools import lru_cache

import msgspec

from receiver.db.database import Transaction
from receiver.ledger.runs.model import Policy, Route

read_policies = msgspec.json.Decoder(tuple[Policy, ...]).decode


class Subscribers:
    """Every known version of every handler."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self._policies = policies
        by_name = {each.name: each for each in policies}
        self.names = by_name.keys()
        self.with_several_versions = {
            each.name for each in policies if not each.is_same_as(by_name[each.name])
        }
        self.handlers_for = lru_cache(maxsize=1024)(self._handlers_for)

    def _handlers_for(self, route: Route) -> tuple[str, ...]:
        return tuple({each.name: None for each in self._policies if each.wants(route)})


async def read_subscribers(tx: Transaction, own: tuple[Policy, ...] = ()) -> Subscribers:
    """This process's handlers, and those that dispatchers have stored."""
    return _combine(own, tuple(await tx.values("stored_policies")))


@lru_cache(maxsize=16)
def _combine(own: tuple[Policy, ...], stored: tuple[str, ...]) -> Subscribers:
    return Subscribers([*own, *(each for text in stored for each in read_policies(text))])
