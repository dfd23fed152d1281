"""What the docs promise about one task's runs, as plainly as it can be written."""

from collections import Counter
from dataclasses import dataclass, field

HANDLERS = ("usual", "once")  # in registration order
MAX_ATTEMPTS = 2
DAY = 86400


@dataclass
class ModelRun:
    update: str
    seq: int
    handler: str
    state: str = "pending"
    attempts: int = 0
    used: int = 0
    free: bool = False
    due: bool = True
    crashes: int = 0  # in a row

    def attempt(self, behaviour):
        self.attempts += 1
        if behaviour in ("fail", "crash"):
            self.used += not self.free
            out_of_attempts = "failed" if self.used >= MAX_ATTEMPTS else "retrying"
            self.state = "held" if self.handler == "once" else out_of_attempts
        else:
            self.state = {"ok": "succeeded", "reject": "rejected", "later": "retrying"}[behaviour]
        self.crashes = self.crashes + 1 if behaviour == "crash" else 0
        self.free, self.due = False, self.crashes == 1


@dataclass
class ModelTask:
    seen: set = field(default_factory=set)
    runs: list = field(default_factory=list)
    heard_at: float = 0
    calls: list = field(default_factory=list)
    effects: Counter = field(default_factory=Counter)

    def deliver(self, update, now):
        """The result and the outcome in the answer."""
        self.heard_at = now
        if update not in self.seen:
            self.seen.add(update)
            self.runs += [ModelRun(update, len(self.seen), handler) for handler in HANDLERS]
            return "accepted", None
        runs = [run for run in self.runs if run.update == update]
        states = {run.state for run in runs}
        for run in runs:
            if run.state in ("retrying", "failed"):
                run.state, run.free, run.due = "retrying", True, True
        if states & {"failed", "rejected", "held"}:
            return "duplicate", "failed"
        return "duplicate", "pending" if states & {"pending", "retrying"} else "succeeded"

    def retry(self, handler):
        for run in self.runs:
            if run.handler == handler and run.state not in ("pending", "succeeded"):
                if run.state != "retrying":
                    run.state, run.used = "pending", 0
                run.due = True

    def discard(self, handler):
        for run in self.runs:
            if run.handler == handler and run.state != "succeeded":
                run.state, run.free = "discarded", False

    def wait_out_backoff(self):
        for run in self.runs:
            run.due = True

    def prune(self, now):
        if all(run.state in ("succeeded", "discarded") for run in self.runs):
            if now - self.heard_at > 90 * DAY:
                self.runs, self.seen = [], set()
            elif now - self.heard_at > 7 * DAY and "completed" in self.seen:
                self.runs = []

    def next_run(self):
        first_in_line = {}
        for run in self.runs:
            if run.state in ("pending", "retrying"):
                first_in_line.setdefault(run.handler, run)
        return next((run for run in first_in_line.values() if run.due), None)

    def attempt(self, run, behaviour):
        run.attempt(behaviour)
        self.calls.append((run.update, run.handler, run.attempts))
        if behaviour == "ok":
            self.effects[run.update, run.handler] += 1
