"""One source's agent. Whatever it says about a task goes to the intake."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from receiver.agents.pace import Backoff
from receiver.client import errors
from receiver.client.errors import AnswerTooLarge, CannotFetch, Refusal
from receiver.client.model import Call, Mode, Profile, mode_without_push, update_mode
from receiver.errors import AgentError, CommitUnknown, LedgerDamaged, LedgerUnavailable
from receiver.intake.intake import Intake, Receipt
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.following import AgentStatus, FollowedTask
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL, Message, State, Status
from receiver.settings import Settings

if TYPE_CHECKING:  # it is slow to import, and a process that only enqueues does not need it
    import httpx

T = TypeVar("T")

_HEALTH_INTERVAL = 5.0  # calls that keep failing, or keep succeeding, touch the ledger this seldom
_OUTAGE_PAUSE = 0.25
# These concern one task or one message, and show that the agent itself is well.
_ABOUT_ONE_CALL = (
    errors.TASK_NOT_FOUND,
    errors.TASK_NOT_CANCELABLE,
    errors.CONTENT_NOT_SUPPORTED,
    errors.INVALID_PARAMS,
    errors.UNSUPPORTED,
)


class Fetched(Struct, frozen=True):
    snapshot: Snapshot
    new_updates: int


class Agent:
    def __init__(
        self,
        source: str,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        transport: "httpx.AsyncBaseTransport | None",
    ) -> None:
        from receiver.client.client import Client

        settings.require_secrets(f"sources.{source}.agent_headers", f"sources.{source}.agent_oauth")
        self.source = source
        self.settings = settings
        self.ledger = ledger
        self.intake = intake
        self.clock = ledger.clock
        self.client = Client(settings, source, ledger.clock, self, transport)
        self.has_accounts = bool(settings.source(source).agent_credentials)
        # For so long a call that hangs may keep others waiting.
        self.patience = max(settings.reconcile_hold, 1.0)
        self.ledger_error: LedgerUnavailable | None = None  # while `patiently` waits
        self._reads: defaultdict[str, Backoff] = defaultdict(lambda: Backoff(self.clock))
        self._is_failing: bool | None = None
        self._failed_account: str | None = None
        self._next_note_at = 0.0

    async def load(self) -> str | None:
        """The stored profile, for the client."""
        with suppress(LedgerUnavailable):
            return await self.ledger.following.profile(self.source)
        return None

    async def save(self, profile: Profile, encoded: str) -> None:
        route, mode = profile.route, update_mode(profile, self.settings, self.source)
        status = AgentStatus(self.source, profile.name, route.binding, route.version, mode)
        with suppress(LedgerUnavailable):  # it can be found out again
            await self.ledger.following.save_profile(status, encoded)

    def mode_without_push(self, profile: Profile) -> Mode:
        return mode_without_push(profile, self.settings, self.source)

    def reads(self, account: str | None) -> Backoff:
        """The pause in an account's polls and searches. Accounts differ only by credentials."""
        return self._reads[account or "" if self.has_accounts else ""]

    def retry_after(self, error: AgentError) -> float:
        return min(error.retry_after or 0, self.settings.reconcile_max)

    @asynccontextmanager
    async def reading(self, account: str | None) -> AsyncIterator[None]:
        """Around a call that reads. Its failure pauses the others if it may concern them too."""
        backoff = self.reads(account)
        try:
            yield
        except AgentError as error:
            backoff.failures = 0 if _is_well(error) else backoff.failures + 1
            if concerns_all(error) or backoff.failures >= self.settings.reconcile_concurrency:
                backoff.pause(self.retry_after(error))
            await self.note_failure(error, account)
            raise
        backoff.reset()
        await self.note_health(None)

    async def note_failure(self, error: AgentError, account: str | None) -> None:
        self._failed_account = account
        await self.note_health(None if _is_well(error) else str(error))

    async def note_health(self, error: str | None) -> None:
        """Keep the last error in the ledger, for `receiver status`, the dashboard and metrics."""
        is_failing = error is not None
        if is_failing == self._is_failing and time.monotonic() < self._next_note_at:
            return
        self._is_failing, self._next_note_at = is_failing, time.monotonic() + _HEALTH_INTERVAL
        with suppress(LedgerUnavailable):
            await self.ledger.following.note_health(self.source, error)

    async def probe(self, account: str | None) -> None:
        """Ask for a task that does not exist. A working agent raises TASK_NOT_FOUND."""
        unknown = str(uuid.uuid4())
        async with self.reading(account):
            await self.client.fetch_task(
                Call(verb="get", account=account, task_id=unknown, context_id=unknown)
            )

    async def recheck(self) -> None:
        """An agent that has come back must not stay listed as failing until something calls it."""
        account = self._failed_account
        if not self.reads(account).until and await self.ledger.following.is_failing(self.source):
            with suppress(AgentError):
                await self.client.headers(account)  # without them, the earlier error says more
                await self.probe(account)

    async def get(self, task_id: str, account: str | None, context_id: str | None) -> Snapshot:
        call = Call(verb="get", account=account, task_id=task_id, context_id=context_id)
        async with self.reading(account):
            return await self.client.fetch_task(call)

    def may_know(self, task: FollowedTask) -> bool:
        """Whether a task that a fetch has not found may exist, and wait for a reply."""
        profile = self.client.known
        is_streamed = task.follow == "stream" and not (profile and profile.has_fetched)
        return is_streamed or not (profile and profile.fetches)

    async def fetch(self, task: FollowedTask) -> Fetched | None:
        """Ask for a task and record the answer. None: the agent does not know it, or cannot say."""
        try:
            snapshot = await self.get(task.task_id, task.account, task.context_id)
        except AnswerTooLarge as error:
            await self.mark_overdue(task.task_id, str(error))
            raise
        except AgentError as error:
            if error.code == errors.TASK_NOT_FOUND or isinstance(error, CannotFetch):
                return None
            raise
        return await self.record(snapshot, task)

    async def record(
        self, snapshot: Snapshot, known: FollowedTask | None, labels: TaskLabels = NO_LABELS
    ) -> Fetched:
        """Record an answer to a call that was made when the task's row was `known`."""
        as_of = known.update_count if known else 0
        receipt = await self.intake.receive(
            snapshot, source=self.source, as_of=as_of, labels=labels
        )
        if receipt.reason is not None:
            await self.mark_overdue(snapshot.task_id, receipt.reason)
        elif known and (known.gone_at is not None or known.error is not None):
            await self.ledger.following.mark_found(self.source, snapshot.task_id)
        return Fetched(snapshot, len(receipt.new))

    async def record_result(self, task_id: str, message: Message, labels: TaskLabels) -> Receipt:
        """A message with which the agent has answered, and for which it has no task, ends one."""
        status = Status(state=State.COMPLETED, message=message)
        result = Snapshot(task_id=task_id, context_id=message.context_id, status=status)
        return await self.intake.receive(result, source=self.source, as_of=0, labels=labels)

    async def track(self, task_id: str, labels: TaskLabels) -> Snapshot:
        known = await self.ledger.following.task(self.source, task_id)
        account = labels.account or (known.account if known else None)
        snapshot = await self.get(task_id, account, known.context_id if known else None)
        await self.record(snapshot, known, labels)
        # A task that the ledger knew already may have a push config.
        follow = "push" if known else self.mode_without_push(await self.client.profile(account))
        await self.ledger.following.expect_updates(self.source, task_id, follow)
        return snapshot

    async def cancel(self, task_id: str) -> None:
        known = await self.ledger.following.task(self.source, task_id)
        account, context_id = (known.account, known.context_id) if known else (None, None)
        try:
            try:
                snapshot = await self.client.fetch_task(
                    Call(verb="cancel", account=account, task_id=task_id, context_id=context_id)
                )
            except Refusal as refusal:
                # One error stands both for "it has ended" and for "it cannot be stopped".
                is_about_task = refusal.code or refusal.status in (400, 409, 501)
                if not is_about_task or refusal.code == errors.TASK_NOT_FOUND:
                    raise
                snapshot = await self.get(task_id, account, context_id)
                if snapshot.status.state not in TERMINAL:
                    raise
        except AgentError as error:
            await self.note_failure(error, account)
            if error.code != errors.TASK_NOT_FOUND:
                raise
            return await self.mark_gone(task_id)
        await self.record(snapshot, known)
        await self.ledger.following.expect_updates(self.source, task_id, "push")

    async def mark_gone(self, task_id: str) -> None:
        await self.ledger.following.mark_gone(self.source, task_id)
        log.warning("task.gone", source=self.source, task=task_id)

    async def mark_overdue(self, task_id: str, error: str) -> None:
        """Stop following a task that is too large, and tell the `on_overdue` handlers."""
        await self.ledger.following.mark_overdue(self.source, task_id, error)
        log.error("task.overdue", source=self.source, task=task_id, error=error)

    async def patiently(self, work: Callable[[], Awaitable[T]], *, is_repeatable: bool = True) -> T:
        """Repeat `work` until the ledger is available, since what it stores would be lost.

        Work that is not repeatable is given up if its commit may have happened.
        """
        while True:
            try:
                result = await work()
            except LedgerUnavailable as error:
                is_risky = isinstance(error, CommitUnknown) and not is_repeatable
                if is_risky or isinstance(error, LedgerDamaged):  # waiting mends no damage
                    raise
                self.ledger_error = error
                await asyncio.sleep(_OUTAGE_PAUSE)
            else:
                self.ledger_error = None
                return result


def _is_well(error: AgentError) -> bool:
    return error.code in _ABOUT_ONE_CALL or isinstance(error, CannotFetch)


def concerns_all(error: AgentError) -> bool:
    """Whether other calls with the same credentials would fail too."""
    is_gateways = isinstance(error, Refusal) and not errors.is_from_agent(error)
    return is_gateways or error.retry_after is not None or errors.is_temporary(error)
