"""The executor that gives attempts to worker processes, and keeps enough of them alive."""

import asyncio
import time
from collections.abc import Callable, Mapping

from receiver.admin.context import Reload, WorkersStatus, WorkerState, WorkerStatus
from receiver.dispatch.executor import AttemptResult
from receiver.errors import ReceiverError
from receiver.ledger.runs.model import Attempt, Policy
from receiver.logs import log
from receiver.server.workers.spawning import Spawner
from receiver.server.workers.worker_handle import WorkerHandle
from receiver.settings import Settings

_MAX_SPARES = 4
_SPARE_IDLE = 5.0  # seconds that a spare worker waits for another isolated attempt
_FIRST_PAUSE, _MAX_PAUSE = 0.5, 5.0  # between tries to start a worker
_MIN_TIME_TO_EXIT = 3.0  # for leaving `lifespan`, even when `shutdown_grace` is used up
_NOT_STARTED = AttemptResult(ending="not started")


class Supervisor:
    """Regular workers share the ordinary attempts. A spare worker runs one isolated attempt."""

    def __init__(self, spawner: Spawner, settings: Settings) -> None:
        self.app = ""
        self.policies: Mapping[str, Policy] = {}
        self.in_process = False
        self.on_change: Callable[[], None] = lambda: None
        self._restarts = 0
        self._start_error: str | None = None  # why no worker can start, until one has
        self._spawner = spawner
        self._settings = settings
        self._version = 0  # counts the switches to other code or settings
        self._alive: list[WorkerHandle] = []
        self._regular: list[WorkerHandle] = []  # those that take new attempts
        self._spares: set[WorkerHandle] = set()
        self._idle_spares: dict[WorkerHandle, asyncio.TimerHandle] = {}
        self._spares_can_start = True
        self._pause = _FIRST_PAUSE
        self._replacements: set[asyncio.Task[None]] = set()
        self._stopping_since: float | None = None

    @property
    def stuck(self) -> int:
        return sum(worker.stuck for worker in self._alive)

    @property
    def slots(self) -> int:
        is_available = any(not worker.is_blocked for worker in self._regular)
        return self._settings.concurrency + self.stuck if is_available else 0

    @property
    def isolated_slots(self) -> int:
        return _MAX_SPARES if self._spares_can_start else 0

    def status(self, last_reload: Reload | None) -> WorkersStatus:
        workers = [
            WorkerStatus(
                pid=worker.pid,
                state=_state(worker),
                attempts=worker.attempts,
                started_at=worker.started_at,
                spare=worker in self._spares,
            )
            for worker in self._alive
        ]
        return WorkersStatus(
            workers=workers,
            restarts=self._restarts,
            last_reload=last_reload,
            start_error=self._start_error,
        )

    async def execute(self, attempt: Attempt) -> AttemptResult:
        policy = self.policies.get(attempt.run.handler)
        if policy is None or not (self._regular or attempt.isolated):
            return _NOT_STARTED
        if attempt.isolated:
            return await self._execute_alone(attempt, policy)
        worker = min(self._regular, key=_load)
        return await worker.execute(attempt, policy.timeout)

    def spawn(self, *, read_settings: bool = False) -> WorkerHandle:
        return self.adopt(WorkerHandle(self._spawner.spawn(read_settings=read_settings)))

    def adopt(self, worker: WorkerHandle) -> WorkerHandle:
        """Watch over a worker from now on. It gets attempts only after a `switch`."""
        if worker.exit_text is None:
            self._alive.append(worker)
        worker.on_change = self._worker_changed
        return worker

    async def start_all(self, first: WorkerHandle, settings: Settings) -> list[WorkerHandle]:
        """Get `settings.workers` workers ready, or none. `first` has imported the app already."""
        workers = [first]
        try:
            workers += (self.spawn() for _ in range(1, settings.workers))
            await first.start(settings)  # alone, so that no two race to run a new `schema`
            for worker in workers[1:]:
                await worker.loaded()
            starts = [worker.start(settings) for worker in workers[1:]]
            for result in await asyncio.gather(*starts, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
        except BaseException:
            self.retire(*workers)
            raise
        return workers

    def switch(self, workers: list[WorkerHandle], settings: Settings) -> None:
        """Give all new attempts to these ready workers. The others finish theirs, and exit."""
        policies = workers[0].policies
        assert policies is not None
        # The code may have changed again while they were starting.
        usable = [w for w in workers if w.policies == policies and not _must_be_replaced(w)]
        outdated = {*self._regular, *self._idle_spares, *workers} - set(usable)
        for task in self._replacements:
            if task is not asyncio.current_task():
                task.cancel()
        self._replacements = set()
        self._version += 1
        self.app = workers[0].app
        self._settings, self.policies, self._regular = settings, policies, usable
        self._start_error = None
        self.retire(*outdated)
        self._replace_missing()
        self.on_change()

    def retire(self, *workers: WorkerHandle) -> None:
        """Give these workers no more attempts, and have them exit after the ones they have."""
        time_to_exit = self._settings.shutdown_grace
        if self._stopping_since is not None:
            time_to_exit -= time.monotonic() - self._stopping_since
        for worker in workers:
            if worker in self._regular:
                self._regular.remove(worker)
            if timer := self._idle_spares.pop(worker, None):
                timer.cancel()
            worker.retire(max(time_to_exit, _MIN_TIME_TO_EXIT))

    def stop_replacing(self) -> None:
        """The sidecar is stopping, so no new attempt will need a worker."""
        if self._stopping_since is None:
            self._stopping_since = time.monotonic()
        for task in self._replacements:
            task.cancel()

    async def close(self) -> None:
        """Wait until every worker has exited. Call it once no attempt is being awaited."""
        self.stop_replacing()
        self.retire(*self._alive)
        ends = [worker.ended for worker in self._alive]
        try:
            if waiting := [*ends, *self._replacements]:
                await asyncio.wait(waiting)
        finally:
            for worker in self._alive:
                worker.kill()

    def _worker_changed(self, worker: WorkerHandle) -> None:
        if worker.exit_text and worker in self._alive:
            self._alive.remove(worker)
            self._spares.discard(worker)
            if worker.policies is not None and not worker.was_told_to_end:
                log.error("worker.died", pid=worker.pid, reason=f"it {worker.exit_text}")
        if _must_be_replaced(worker) and worker.policies is not None and not worker.is_retiring:
            if worker in self._regular and self._stopping_since is None:
                self._restarts += 1
            if worker.stuck:
                reason = "a handler will not stop. It is killed once its other attempts have ended"
                log.warning("worker.stuck", pid=worker.pid, reason=reason)
            self.retire(worker)
            self._replace_missing()
        self.on_change()

    def _replace_missing(self) -> None:
        missing = self._settings.workers - len(self._regular) - len(self._replacements)
        if self._stopping_since is None and self._version:
            for _ in range(missing):
                self._replacements.add(asyncio.create_task(self._replace()))

    async def _replace(self) -> None:
        """Start one regular worker, however many tries that takes."""
        while (worker := await self._start_one()) is None:
            await asyncio.sleep(self._pause)
        self._replacements.discard(asyncio.current_task())
        if worker.policies == self.policies:
            self._regular.append(worker)
            self._worker_changed(worker)
        else:
            self._switch_to_changed_code(worker)

    async def _start_one(self, *, spare: bool = False) -> WorkerHandle | None:
        """A ready worker with the present settings. It imports the code as it is on disk now."""
        worker = None
        try:
            worker = self.spawn()
            if spare:
                self._spares.add(worker)
            await worker.loaded()
            await worker.start(self._settings)
        except BaseException as error:
            if worker:
                self.retire(worker)
            if not isinstance(error, ReceiverError):
                raise
            if str(error) != self._start_error:
                log.error("worker.start_failed", error=str(error))
            self._pause = min(self._pause * 2, _MAX_PAUSE) if self._start_error else _FIRST_PAUSE
            self._start_error = str(error)
            return None
        self._start_error = None
        return worker

    def _switch_to_changed_code(self, worker: WorkerHandle) -> None:
        """All regular workers must have the same handlers, and the old code is gone from disk."""
        log.warning("worker.code_changed", reason="a new worker has other handlers; all follow it")
        self._spares.discard(worker)
        self.switch([worker], self._settings)

    async def _execute_alone(self, attempt: Attempt, policy: Policy) -> AttemptResult:
        version = self._version
        if self._idle_spares:
            spare, timer = self._idle_spares.popitem()
            timer.cancel()
        elif started := await self._start_one(spare=True):
            spare = started
        else:
            self._allow_spares(False)
            asyncio.get_running_loop().call_later(self._pause, self._allow_spares, True)
            return _NOT_STARTED

        if version != self._version or _must_be_replaced(spare):
            self.retire(spare)
            return _NOT_STARTED
        if spare.policies != self.policies:
            self._switch_to_changed_code(spare)
            return _NOT_STARTED
        try:
            return await spare.execute(attempt, policy.timeout)
        finally:
            if version != self._version or spare.is_retiring or spare.attempts:
                self.retire(spare)
            else:
                loop = asyncio.get_running_loop()
                self._idle_spares[spare] = loop.call_later(_SPARE_IDLE, self.retire, spare)

    def _allow_spares(self, allowed: bool) -> None:
        self._spares_can_start = allowed
        self.on_change()


def _load(worker: WorkerHandle) -> tuple[bool, int]:
    return worker.is_blocked, worker.attempts


def _must_be_replaced(worker: WorkerHandle) -> bool:
    return worker.wants_replacement or worker.exit_text is not None


def _state(worker: WorkerHandle) -> WorkerState:
    if worker.stuck:
        return "stuck"
    if worker.is_retiring:
        return "draining"
    return "starting" if worker.policies is None else "ready"
