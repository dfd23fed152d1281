"""Which runs start, without a ledger."""

from collections import Counter

import pytest

from receiver.ledger.runs.model import OpenRun, Policy
from receiver.ledger.runs.plan import ClaimRequest, Plan, Queues

NOW = 1000.0


def plan(slots=64, **handlers):
    policies = {
        name: Policy(name=name, kinds=frozenset(), **options) for name, options in handlers.items()
    }
    request = ClaimRequest(
        owner=1,
        lock_number=1,
        policies=policies,
        slots=slots,
        isolated_slots=1,
        under_way=frozenset(),
        turns={},
        scan=True,
    )
    return Plan(request, (), NOW)


def due(handler, tasks, **fields):
    return [OpenRun(task, 1, handler, NOW, **fields) for task in tasks]


def test_only_the_first_run_of_a_queue_on_an_idle_task_is_a_candidate():
    first, second, other = (OpenRun(1, *run, NOW) for run in ((1, "a"), (2, "a"), (2, "b")))
    running, waiting = OpenRun(2, 1, "a", NOW, state="running"), OpenRun(2, 2, "b", NOW)
    queues = Queues([second, waiting, other, first, running])
    assert sorted(queues.candidates, key=lambda run: run.handler) == [first, other]
    assert [run for run in queues.runs if not queues.is_ready(run)] == [running, second]


def test_slots_are_shared_between_handlers_whatever_their_backlogs():
    shared = plan(slots=4, many={}, few={})
    chosen = shared.choose([*due("many", range(100)), *due("few", [100, 101, 102])])
    assert Counter(run.handler for run in chosen.values()) == {"many": 2, "few": 2}
    assert (sorted(chosen), shared.claim.backlog) == ([0, 1, 100, 101], True)


@pytest.mark.parametrize(("running", "starts"), [(0, 3), (2, 1), (5, 0)])
def test_concurrency_counts_the_attempts_of_all_processes(running, starts):
    limited = plan(work={"concurrency": 3})
    limited.limit("work", running, 0)
    assert len(limited.choose(due("work", range(10)))) == starts


def test_the_next_wake_up_is_the_earliest_retry_or_turn_of_a_rate():
    waiting = plan(slow={"rate": 0.5}, work={})
    waiting.limit("slow", 0, 0)
    retry = OpenRun(9, 1, "work", NOW + 5, state="retrying")
    assert list(waiting.choose([*due("slow", [1, 2]), retry])) == [1]
    assert (waiting.claim.next_due_at, waiting.claim.backlog) == (NOW + 2, False)


def test_isolated_runs_have_slots_of_their_own():
    runs = [*due("work", [1, 2], isolated=1), *due("work", [3, 4])]
    assert list(plan(slots=1, work={}).choose(runs)) == [1, 3]
