"""A line for each delivery and each attempt, for the commands that run handlers themselves."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from structlog.typing import EventDict

from receiver.cli import output
from receiver.dispatch.attempts import Finished
from receiver.intake.intake import Receipt
from receiver.ledger.runs.model import NEEDS_OPERATOR, RunState
from receiver.protocol.model import ArtifactUpdate, StatusUpdate, Update
from receiver.settings import Settings
from receiver.wiring import Components

_TOLD = ("delivery.", "dispatcher.leading", *(f"run.{state}" for state in RunState))


class Narrator:
    def __init__(self, settings: Settings, *, quiet: bool) -> None:
        if settings.log_level != "debug":
            structlog.get_config()["processors"].insert(0, _drop_what_is_told)
        self.fates: Counter[str] = Counter()
        self._quiet = quiet
        self._attempts: Counter[RunState] = Counter()
        self._waiting = 0
        self._elsewhere = False
        self._stuck = False
        self._lines: list[str] = []
        self._error: OSError | None = None

    @property
    def gave_up(self) -> bool:
        return self._stuck or any(self._attempts[state] for state in NEEDS_OPERATOR)

    @asynccontextmanager
    async def running_handlers(self, components: Components) -> AsyncIterator[None]:
        """Tell of attempts during the block, and after it until nothing is due."""
        dispatcher = components.dispatcher
        assert dispatcher is not None
        dispatcher.observers.append(self._attempted)
        yield
        self._stuck = not await dispatcher.drain(patience=components.settings.shutdown_grace)
        self._elsewhere = not dispatcher.leading
        self._waiting = (await components.ledger.reports.summary()).runs[RunState.RETRYING]

    def recorded(self, place: str, receipt: Receipt) -> None:
        if receipt.result == "accepted":
            news = "" if self._quiet else ", ".join(map(_describe, receipt.new[-3:]))
            more = f" and {len(receipt.new) - 3} before" if len(receipt.new) > 3 else ""
            self.delivered(place, "accepted", f"{_task(receipt.task_id)}: {news}{more}")
        elif receipt.result == "duplicate":
            self.delivered(place, "duplicate", f"{_task(receipt.task_id)}: nothing new")
        else:
            self.delivered(place, "refused", receipt.reason or receipt.result)

    def delivered(self, place: str, fate: str, detail: str) -> None:
        if self._error:
            raise self._error
        self.fates[fate] += 1
        if fate == "refused":
            self._flush()  # to keep the order on a terminal
            output.note(f"{fate:9}  {output.printable(f'{place}  {detail}', 2000)}")
        elif not self._quiet:
            self._tell(fate, f"{place}  {detail}")

    def about_runs(self) -> str:
        if self._elsewhere:
            return "Another process dispatches on this ledger, and runs the handlers."
        ends = ", ".join(
            f"{number:,} {'led to a retry' if state == RunState.RETRYING else state}"
            for state, number in self._attempts.most_common()
        )
        total = output.count(self._attempts.total(), "handler attempt")
        text = f"{total}: {ends}." if ends else "No handler ran."
        if self._stuck:
            left = "A handler outlived its timeout, and was left for the next start to recover."
            return f"{text} {left}" if ends else left
        if self._waiting:
            text += f" {output.count(self._waiting, 'run')} will be retried by `receiver serve`."
        if self._waiting or self.gave_up:
            text += " `receiver show TASK` has the tracebacks."
        return text

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        try:
            sys.stdout.write("".join(lines))
            sys.stdout.flush()
        except OSError as error:  # Raised where it can stop the command.
            self._error = error

    def _attempted(self, finished: Finished) -> None:
        self._attempts[finished.state] += 1
        if finished.state == RunState.SUCCEEDED and self._quiet:
            return
        text = f"  {finished.handler} on {_task(finished.task_id)}"
        if finished.attempt > 1:
            text += f", attempt {finished.attempt}"
        if finished.error_text is not None:
            text += f": {finished.error_text}"
        self._tell(finished.state, text)

    def _tell(self, word: str, text: str) -> None:
        # Gathered for a turn of the loop: under a progress bar, each write redraws the bar.
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._flush)
        self._lines.append(f"{output.word(word, 9)}  {output.printable(text, 2000)}\n")


def _drop_what_is_told(_logger: object, _level: str, event: EventDict) -> EventDict:
    if str(event.get("event")).startswith(_TOLD):
        raise structlog.DropEvent
    return event


def _task(task_id: str | None) -> str:
    return "no task" if task_id is None else task_id


def _describe(update: Update) -> str:
    if isinstance(update, StatusUpdate):
        text = str(update.state)
    elif isinstance(update, ArtifactUpdate):
        text = f"{'chunk of' if update.append else 'artifact'} {update.artifact.id}"
    else:
        text = "message"
    return text + " (stale)" * update.stale + " (ambiguous)" * update.ambiguous
