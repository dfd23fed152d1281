"""What the dashboard and the metrics are given to show and change."""

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct, field

from receiver.admin.counters import Counters
from receiver.agents.agents import Agents
from receiver.dispatch.attempts import AttemptObserver
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.handlers import HandlerStatus
from receiver.ledger.tasks.following import AgentStatus
from receiver.results import Results
from receiver.settings import Settings

WorkerState = Literal["starting", "ready", "draining", "stuck"]


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """A live worker process.

    A `draining` worker finishes its attempts and gets no more, as after a reload. A `stuck` one
    has a handler that outlived its timeout and will not stop.
    """

    pid: int
    state: WorkerState
    attempts: int  # in progress now
    started_at: float  # seconds since the epoch
    spare: bool = False  # runs one attempt alone, which may have crashed other workers


class Reload(Struct, frozen=True, kw_only=True):
    """A finished reload of the code and settings."""

    at: float  # seconds since the epoch
    error: str | None = None  # why it failed; the previous code and settings are still in use


class WorkersStatus(Struct, frozen=True, kw_only=True):
    """The sidecar's worker processes at one moment."""

    workers: Sequence[WorkerStatus]
    restarts: int = 0  # workers replaced because they died or were stuck, since the sidecar started
    last_reload: Reload | None = None
    start_error: str | None = None  # why a replacement cannot start, until one has


class AdminContext(Struct, kw_only=True):
    """The parts of one open receiver. A reload assigns `settings`; each request reads it anew."""

    settings: Settings
    ledger: Ledger
    intake: Intake
    attempt_observers: list[AttemptObserver]
    dispatching: Callable[[], bool]  # whether this process runs handlers at the moment
    answer_observers: list[Callable[[int, float], None]]
    results: Results
    agents: Callable[[], Agents]  # a function, because a reload replaces them
    workers: Callable[[], WorkersStatus] | None = None  # None outside the sidecar
    push_config_command: str | None = None  # what to type for a push config of this sidecar
    sample_push: str | None = None  # what to type for a first push to it
    counters: Counters = field(default_factory=Counters)

    def __post_init__(self) -> None:
        self.intake.observers.append(self.counters.count_delivery)
        self.answer_observers.append(self.counters.count_answer)
        self.attempt_observers.append(self.counters.count_attempt)

    async def handler_statuses(self) -> dict[str, HandlerStatus]:
        return {handler.name: handler for handler in await self.ledger.runs.handlers()}

    async def agent_statuses(self) -> list[AgentStatus]:
        """The status of each agent in the settings, also of one that was never called."""
        known = {agent.source: agent for agent in await self.ledger.following.agents()}
        return [
            known.get(name, AgentStatus(source=name))
            for name, source in self.settings.sources.items()
            if source.agent
        ]
