"""A trial: one timed load on running servers, with checks that they did all of its work."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from tests.bench import client, workload
from tests.bench.processes import WorkNotDone, command, require

CONNECTIONS = 64
MAX_SILENCE = 60  # Seconds without a run, after which the missing runs count as lost.


@dataclass(frozen=True, kw_only=True)
class Guarantees:
    """What a contestant claims to do, and so what is checked."""

    handles: bool = True  # Each update reaches the handler once.
    tells_duplicates: bool = True  # A repeat is answered 200, anything else 202.
    keeps_order: bool = True  # A task's updates reach the handler in order.


ALL_GUARANTEES = Guarantees()


@dataclass(frozen=True, kw_only=True)
class Trial:
    answers: list[client.Answer]
    handled_at: dict[int, float]  # By update number.
    seconds: float  # From the first request until the last answer or run, whichever is later.
    client_cpu: float
    server_cpu: float

    @property
    def rate(self):
        return len(self.answers) / self.seconds

    @property
    def answer_rate(self):
        """Deliveries a second until the last answer, however far the handlers are behind."""
        started_at = min(answer.sent_at for answer in self.answers)
        return len(self.answers) / (self.answers[-1].answered_at - started_at)


def run(servers, tasks, *, connections=CONNECTIONS, guarantees=ALL_GUARANTEES):
    tasks = list(tasks)
    numbers = [[each.number for each in task if not each.repeat] for task in tasks]
    marks = [len(server.tally) for server in servers]
    cpu = sum(server.cpu_seconds() for server in servers)

    answers, client_cpu = client.push([server.port for server in servers], tasks, connections)
    require("Answers", len(answers), sum(map(len, tasks)))
    wrong = Counter(
        answer.status
        for answer in answers
        if answer.status != (200 if answer.delivery.repeat and guarantees.tells_duplicates else 202)
    )
    if wrong:
        raise servers[0].failure(f"gave wrong answers, by status: {dict(wrong)}")
    if guarantees.handles:
        wait_for_runs(servers, sum(marks) + sum(map(len, numbers)))
    cpu = sum(server.cpu_seconds() for server in servers) - cpu

    runs = [run for s, mark in zip(servers, marks, strict=True) for run in s.tally.runs(mark)]
    if guarantees.handles:
        require_each_once(runs, numbers, in_order=guarantees.keeps_order)
    ended_at = max([answers[-1].answered_at, *(at for at, _ in runs)])
    return Trial(
        answers=answers,
        handled_at={number: at for at, number in runs},
        seconds=ended_at - min(answer.sent_at for answer in answers),
        client_cpu=client_cpu,
        server_cpu=cpu,
    )


def warm_up(servers, guarantees=ALL_GUARANTEES):
    """A few untimed tasks, so that lazy imports and first connections are not measured."""
    return run(servers, workload.lifecycles(8), connections=8, guarantees=guarantees)


def require_each_once(runs, tasks, *, in_order=True):
    """`runs` are from tallies; `tasks` holds each task's update numbers in the order sent."""
    handled_at = {number: at for at, number in runs}
    sent = {number for task in tasks for number in task}
    require("Updates that never reached the handler", len(sent - handled_at.keys()), 0)
    require("Runs of the handler", len(runs), len(sent))
    if in_order and any(handled_at[a] > handled_at[b] for task in tasks for a, b in pairwise(task)):
        raise WorkNotDone("A task's updates were handled out of order.")


def require_recorded(folder, *trials, before=0, ledger="receiver.db", **variables):
    """The ledger of a stopped sidecar holds each update, with a run that succeeded."""
    updates = before + sum(len(trial.handled_at) for trial in trials)
    status = command(folder, "status", ledger=ledger, **variables).result
    require("Updates in the ledger", status["updates"], updates)
    runs = {state: count for state, count in status["runs"].items() if count}
    require("Runs in the ledger", runs, {"succeeded": updates})


def wait_for_runs(servers, total):
    """Wait until the tallies of `servers` hold `total` runs."""
    seen, seen_at = 0, time.monotonic()
    while (done := sum(len(server.tally) for server in servers)) < total:
        for server in servers:
            server.require_alive()
        if done > seen:
            seen, seen_at = done, time.monotonic()
        elif time.monotonic() - seen_at > MAX_SILENCE:
            raise servers[0].failure(f"left {total - done} updates unhandled")
        time.sleep(0.01)
