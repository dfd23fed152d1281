"""Any sequence of events leaves the ledger as it leaves a simple model."""

import asyncio
import itertools
import sqlite3
from collections import Counter
from contextlib import AsyncExitStack, closing
from operator import itemgetter

import psycopg
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from receiver import Receiver, Reject, RetryLater
from receiver.db.sqlite import _WRITER_PRAGMAS
from receiver.ledger.runs import manual
from receiver.settings.values import is_postgres
from tests.ledger.model import DAY, HANDLERS, MAX_ATTEMPTS, ModelTask
from tests.opened import StillClock, open_app
from tests.support import status

TASKS = ("a", "b")
UPDATES = {"submitted": 1, "working": 2, "completed": 3}  # and the second at which each was sent
tasks, handlers = st.sampled_from(TASKS), st.sampled_from(HANDLERS)
behaviours = st.sampled_from(["ok", "fail", "reject", "later"])
updates = st.sampled_from(list(UPDATES))
SCHEMA = "CREATE TABLE IF NOT EXISTS effects (task TEXT, state TEXT, handler TEXT)"


def connect(ledger):
    """With the database's own driver, past all of the receiver's code."""
    if is_postgres(ledger):
        return psycopg.connect(ledger, autocommit=True, options="-csearch_path=public,a2a_receiver")
    return sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)


class Machine(RuleBasedStateMachine):
    """After each rule, the ledger and the model both run whatever is due."""

    def __init__(self, ledger):
        super().__init__()
        self.location = ledger
        self.clock = StillClock()
        self.model = {task: ModelTask() for task in TASKS}
        self.calls = {task: [] for task in TASKS}
        self.behaviours = dict.fromkeys(itertools.product(TASKS, HANDLERS), "ok")
        self.trap = None
        self.app = Receiver(schema=SCHEMA)
        for name in HANDLERS:
            options = {"max_attempts": MAX_ATTEMPTS, "at_most_once": name == "once"}
            self.app.on_update(name=name, **options)(self.make_handler(name))
        self.runner = asyncio.Runner()
        self.stack = AsyncExitStack()
        self.runner.run(self.start())
        self.reader = connect(ledger)

    def make_handler(self, name):
        async def handler(update, run):
            task, state = update.task_id, update.state.value
            self.calls[task].append((state, name, run.attempt))
            run.write_on_success("INSERT INTO effects VALUES (?, ?, ?)", [task, state, name])
            if self.trap and not self.trap.is_set():
                self.trap.set()
                await asyncio.Event().wait()
            errors = {"fail": ValueError(), "reject": Reject("no"), "later": RetryLater(60)}
            if error := errors.get(self.behaviours[task, name]):
                raise error

        return handler

    async def start(self):
        opened = open_app(self.app, self.location, clock=self.clock, shutdown_grace=0)
        self.opened = await self.stack.enter_async_context(opened)

    async def restart(self):
        """With no grace, an attempt under way is left as a kill would leave it."""
        await self.stack.aclose()
        await self.start()

    def teardown(self):
        with self.runner, closing(self.reader):
            self.runner.run(self.stack.aclose())

    @initialize(hows=st.lists(behaviours, min_size=4, max_size=4))
    def begin(self, hows):
        self.behaviours = dict(zip(self.behaviours, hows, strict=True))

    @rule(task=tasks, handler=handlers, how=behaviours)
    def behave(self, task, handler, how):
        self.behaviours[task, handler] = how

    @rule(task=tasks, update=updates)
    def deliver(self, task, update):
        async def push():
            return await self.opened.push(status(task, update, at=UPDATES[update]))

        receipt = self.runner.run(push())
        expected = self.model[task].deliver(update, self.clock.now())
        assert (receipt.result, receipt.outcome) == expected

    @rule(task=tasks, update=updates)
    def deliver_and_crash(self, task, update):
        self.trap = asyncio.Event()
        self.deliver(task, update)
        if run := self.model[task].next_run():
            self.model[task].attempt(run, "crash")
            self.runner.run(asyncio.wait_for(self.trap.wait(), 30))
        self.runner.run(self.restart())
        self.trap = None

    @rule(task=tasks, handler=handlers, command=st.sampled_from(["retry", "discard"]))
    def mend(self, task, handler, command):
        selection = manual.Selection(task_id=task, handler=handler)
        self.runner.run(getattr(self.opened.ledger.manual, command)(selection))
        getattr(self.model[task], command)(handler)

    @rule(seconds=st.sampled_from([3601, 8 * DAY, 91 * DAY]), pruning=st.booleans())
    def advance(self, seconds, pruning):
        self.clock.advance(seconds)
        for task in self.model.values():
            task.wait_out_backoff()
        if pruning:
            self.agrees_with_the_model()
            self.runner.run(self.opened.ledger.retention.prune(self.opened.components.settings))
            for task in self.model.values():
                task.prune(self.clock.now())

    @invariant()
    def agrees_with_the_model(self):
        self.runner.run(self.opened.drain())
        runs, effects = [], Counter()
        for name, task in self.model.items():
            while run := task.next_run():
                task.attempt(run, self.behaviours[name, run.handler])
            # The order between handlers also depends on how long each run has waited, with jitter.
            by_handler = itemgetter(1)
            assert sorted(self.calls[name], key=by_handler) == sorted(task.calls, key=by_handler)
            runs += [(name, run.seq, run.handler, run.state, run.attempts) for run in task.runs]
            effects.update({(name, *effect): count for effect, count in task.effects.items()})
        stored = self.reader.execute(
            "SELECT t.task_id, r.seq, r.handler, r.state, r.attempt FROM ledger_runs r"
            " JOIN ledger_tasks t ON t.number = r.task",
        )
        assert sorted(stored) == sorted(runs)
        assert Counter(self.reader.execute("SELECT * FROM effects")) == effects
        summary = self.runner.run(self.opened.ledger.reports.summary())
        assert +Counter(summary.runs) == Counter(run[3] for run in runs)
        assert summary.tasks == sum(bool(task.seen) for task in self.model.values())


def test_the_ledger_follows_the_model(ledger_url, request, monkeypatch):
    # No power is cut here, and syncing would take much of the time.
    monkeypatch.setattr("receiver.db.sqlite._WRITER_PRAGMAS", (*_WRITER_PRAGMAS, "synchronous = 0"))
    numbers = itertools.count()

    def machine():
        if is_postgres(ledger_url):
            return Machine(request.getfixturevalue("postgres").create_database())
        return Machine(f"{ledger_url}.{next(numbers)}")

    options = settings(
        max_examples=3 if is_postgres(ledger_url) else 30,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking would outlast the test's timeout
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
