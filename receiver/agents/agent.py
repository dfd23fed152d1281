"""One source's agent. Whatever it says about a task goes to the intake."""

from contextlib import suppress

import httpx
from msgspec import Struct
from msgspec.structs import replace

from receiver.agents.health import Health
from receiver.agents.pace import QUICKEST_POLL
from receiver.agents.sent import Sent
from receiver.client.client import Client
from receiver.client.errors import TASK_NOT_FOUND, UNSUPPORTED, Refusal
from receiver.client.model import Call, Profile, can_subscribe, update_mode
from receiver.errors import AgentError, LedgerUnavailable, SetupError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.tasks.following import AgentStatus, FollowedTask, Mode
from receiver.ledger.tasks.labels import NO_LABELS, TaskLabels
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import TERMINAL
from receiver.settings import Settings


class Refreshed(Struct, frozen=True):
    snapshot: Snapshot
    new_updates: int


class _Memory(Struct):
    source: str
    settings: Settings
    ledger: Ledger

    async def load(self) -> str | None:
        with suppress(LedgerUnavailable):
            return await self.ledger.following.records.profile(self.source)
        return None

    async def save(self, profile: Profile, encoded: str) -> None:
        status = AgentStatus(
            source=self.source,
            name=profile.name,
            binding=profile.route.binding,
            version=profile.route.version,
            updates=update_mode(profile, self.settings, self.source),
        )
        with suppress(LedgerUnavailable):  # it can be found out again
            await self.ledger.following.records.save_profile(status, encoded)


class Agent:
    def __init__(
        self,
        source: str,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        if settings.source(source).agent is None:
            raise SetupError(
                f"the source {source!r} has no agent. Set `agent` under [sources.{source}] in "
                "receiver.toml to the agent's URL"
            )
        settings.require_secrets(f"sources.{source}.agent_headers", f"sources.{source}.agent_oauth")
        self.source = source
        self.settings = settings
        self.ledger = ledger
        self.intake = intake
        memory = _Memory(source, settings, ledger)
        self.client = Client(settings, source, ledger.clock, memory, transport)
        self.health = Health(source, ledger.following.records)

    async def profile(self) -> Profile:
        try:
            return await self.client.profile()
        except AgentError as error:
            await self.health.note(str(error))
            raise

    async def refresh(self, task_id: str) -> Refreshed | None:
        """Ask for a task and record the answer. None: the agent does not know it."""
        known = await self.ledger.following.task(self.source, task_id)
        found = await self.fetch(task_id, known)
        if found is None:
            await self.mark_gone(task_id)
        return found

    async def fetch(self, task_id: str, known: FollowedTask | None) -> Refreshed | None:
        """Like `refresh`, for a task whose row was just read. It does not mark the task as gone."""
        try:
            return await self._call_and_record(Call(verb="get", task_id=task_id), known)
        except AgentError as error:
            if error.code != TASK_NOT_FOUND:
                raise
            return None

    async def fetch_with_labels(self, task_id: str, labels: TaskLabels) -> Refreshed:
        """Record a task that the ledger need not know yet. An unknown one is an error."""
        known = await self.ledger.following.task(self.source, task_id)
        call = Call(verb="get", task_id=task_id)
        return await self._call_and_record(call, known, labels)

    async def track(self, task_id: str, labels: TaskLabels) -> Sent:
        known = await self.ledger.following.task(self.source, task_id)
        found = await self.fetch_with_labels(task_id, labels)
        follow: Mode = "push"  # a task that the ledger knew already may have a push config
        if known is None:
            streams = can_subscribe(await self.profile(), self.settings, self.source)
            follow = "stream" if streams else "poll"
        await self.expect_updates(task_id, follow)
        return Sent(task_id=task_id, context_id=found.snapshot.context_id, source=self.source)

    async def cancel(self, task_id: str) -> None:
        known = await self.ledger.following.task(self.source, task_id)
        try:
            found = await self._call_and_record(Call(verb="cancel", task_id=task_id), known)
        except AgentError as error:
            if error.code == TASK_NOT_FOUND:
                await self.mark_gone(task_id)
                return
            # One error stands both for "it has ended" and for "it cannot be stopped".
            refused = isinstance(error, Refusal) and (error.code or error.status in (400, 409, 501))
            if not refused or not await self._is_over(task_id):
                raise
        else:
            if found.snapshot.status.state not in TERMINAL:
                await self.expect_updates(task_id, "push")

    async def expect_updates(self, task_id: str, follow: Mode) -> None:
        """Ask for the task soon. `follow` is stored only if the task has no such mode yet."""
        within = 0.0 if follow == "stream" else QUICKEST_POLL
        await self.ledger.following.expect_updates(
            self.source, task_id, within=within, follow=follow
        )

    async def mark_gone(self, task_id: str) -> None:
        await self.ledger.following.mark_gone(self.source, task_id)
        log.warning("task.gone", source=self.source, task=task_id)

    async def record(
        self, snapshot: Snapshot, known: FollowedTask | None, labels: TaskLabels = NO_LABELS
    ) -> Refreshed:
        """Record an answer to a call that was made when the task's row was `known`."""
        as_of = known.update_count if known else 0
        receipt = await self.intake.feed(snapshot, source=self.source, as_of=as_of, labels=labels)
        if known and known.gone_at is not None:
            await self.ledger.following.mark_found(self.source, snapshot.task_id)
        return Refreshed(snapshot=snapshot, new_updates=len(receipt.new))

    async def _call_and_record(
        self, call: Call, known: FollowedTask | None, labels: TaskLabels = NO_LABELS
    ) -> Refreshed:
        call = replace(call, context_id=known.context_id if known else None)
        async with self.health.watching(ignore=(UNSUPPORTED,) if call.verb == "cancel" else ()):
            snapshot = await self.client.fetch_task(call)
        return await self.record(snapshot, known, labels)

    async def _is_over(self, task_id: str) -> bool:
        found = await self.refresh(task_id)
        return found is None or found.snapshot.status.state in TERMINAL
