"""Which handlers get a run for an update.

Subscriptions belong to an app and outlast its processes: each start stores the app's handlers in
place of its earlier ones. Each dispatcher also stores the handlers of its own code, which keeps an
older version subscribed for as long as it runs. So any process, even one that imports no handler,
creates the runs of all of them.
"""

from collections.abc import Sequence
from functools import lru_cache

import msgspec
from msgspec import Struct

from receiver.db.database import Row, Transaction
from receiver.errors import SetupError
from receiver.ledger.runs.model import Policy, Route
from receiver.ledger.store import Store
from receiver.protocol.jsontext import dumps

HANDLERS_LOCK = "handlers"  # guards the rows of apps and dispatchers
_UNNAMED = "(unnamed) "  # begins the name of what a ledger of an earlier format had stored

_read_policies = msgspec.json.Decoder(tuple[Policy, ...]).decode


class DispatcherRow(Struct, frozen=True):
    owner: int
    lock_number: int | None
    subscriptions: str
    joined: int
    in_process: int

    @property
    def policies(self) -> tuple[Policy, ...]:
        return _read_policies(self.subscriptions)


class HandlerStatus(Struct, frozen=True, kw_only=True):
    """A handler that is subscribed, or that is paused."""

    name: str
    paused: bool
    running: int  # attempts under way, over all processes
    known: bool = True  # False: it is paused, but not subscribed
    concurrency: int | None = None
    rate: float | None = None  # attempts a second
    at_most_once: bool = False


class Subscribers:
    """Every version of every handler that gets runs, and the names of the paused ones."""

    def __init__(self, own: Sequence[Policy], rows: Sequence[Row]) -> None:
        stored: dict[str, list[Policy]] = {"app": [], "dispatcher": []}
        self.paused = set()
        for kind, _, text in sorted(rows, key=tuple):
            if kind == "paused":
                self.paused.add(text)
            else:
                stored[kind] += _read_policies(text)
        # An app's version gives way to those that are running. Otherwise, after a rollback, its
        # runs would wait for code that never comes, and hold back the runs behind them.
        running = {each.name for each in stored["dispatcher"]}
        resting = [each for each in stored["app"] if each.name not in running]
        self._policies = [*own, *resting, *stored["dispatcher"]]
        self.newest = {each.name: each for each in self._policies}
        self.with_several_versions = {
            each.name for each in self._policies if not each.is_same_as(self.newest[each.name])
        }
        self.handlers_for = lru_cache(maxsize=1024)(self._handlers_for)

    def _handlers_for(self, route: Route) -> tuple[str, ...]:
        return tuple({each.name: None for each in self._policies if each.wants(route)})


_subscribers = lru_cache(maxsize=16)(Subscribers)


async def read_subscribers(tx: Transaction, own: tuple[Policy, ...]) -> Subscribers:
    """`own` are this process's handlers, which get runs whether or not they are stored."""
    return _subscribers(own, tuple(await tx.run("known_handlers")))


async def subscribe(tx: Transaction, app: str, policies: Sequence[Policy]) -> list[str]:
    """Store the handlers of an app that starts. Returns the names of those that it has dropped.

    A handler's name is unique in a ledger. So another app keeps a handler of the same name only
    if it subscribes to the same updates, as when both include one router.
    """
    ours, dropped = {each.name: each for each in policies}, []
    for name, text in await tx.run("apps"):
        stored = _read_policies(text)
        shares_handler = any(each.name in ours for each in stored)
        # Each release of an app may have a folder of its own.
        if name == app or (shares_handler and _without_folder(name) == _without_folder(app)):
            dropped += [each.name for each in stored if each.name not in ours]
            await _put_app(tx, name, [])
            continue
        kept = [
            each
            for each in stored
            if each.name not in ours
            or (each.is_same_as(ours[each.name]) and not name.startswith(_UNNAMED))
        ]
        if len(kept) < len(stored):
            await _put_app(tx, name, kept)
    await _put_app(tx, app, policies)
    return dropped


def _without_folder(app: str) -> str:
    """An app that was given no name is called "MODULE in FOLDER"."""
    return app.partition(" in ")[0]


async def _put_app(tx: Transaction, name: str, policies: Sequence[Policy]) -> None:
    await tx.run("put_app" if policies else "remove_app", name=name, subscriptions=dumps(policies))


class Subscriptions(Store):
    own: tuple[Policy, ...] = ()  # this process's handlers

    async def handlers(self) -> list[HandlerStatus]:
        """The handlers that are subscribed, and any other that is paused."""

        async def read(tx: Transaction) -> list[HandlerStatus]:
            known = await read_subscribers(tx, self.own)
            running = {row[0]: row[1] for row in await tx.run("running_counts")}
            return [
                HandlerStatus(
                    name=name,
                    paused=name in known.paused,
                    running=running.get(name, 0),
                    concurrency=policy.concurrency,
                    rate=policy.rate,
                    at_most_once=policy.at_most_once,
                )
                for name, policy in known.newest.items()
            ] + [
                HandlerStatus(name=name, paused=True, running=running.get(name, 0), known=False)
                for name in sorted(known.paused - known.newest.keys())
            ]

        return await self._db.read(read)

    async def retire(self, handler: str) -> None:
        """Give a handler no more runs, until an app starts with it. The runs that it has stay."""
        rows = await self._db.fetch(DispatcherRow, "dispatchers")
        having = [row for row in rows if any(each.name == handler for each in row.policies)]
        if await self._db.live_owners({row.lock_number for row in having if row.lock_number}):
            raise SetupError(
                f"a running process has the handler {handler}. Remove the handler from its code, "
                "or stop that process first"
            )

        def others(policies: Sequence[Policy]) -> list[Policy]:
            return [each for each in policies if each.name != handler]

        async def work(tx: Transaction) -> None:
            await tx.lock([HANDLERS_LOCK])
            for name, text in await tx.run("apps"):
                await _put_app(tx, name, others(_read_policies(text)))
            for row in having:
                kept = dumps(others(row.policies))
                await tx.run("shrink_dispatcher", owner=row.owner, subscriptions=kept)

        await self._db.write(work)
