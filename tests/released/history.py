"""Fills a ledger with every kind of row. This module runs only against the latest release."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime

from receiver.clock import Clock

from receiver import AgentError
from tests.released.project import SENDS, push, send, summary
from tests.released.traffic import chunk, delivery
from tests.support import artifact, eventually, snapshot, status

# The ledger is dated in the past, so that its retries are due wherever the tests run.
SECONDS_AGO = time.time() - datetime(2025, 1, 6, tzinfo=UTC).timestamp()
A_MONTH = 30 * 86400

SITECUSTOMIZE = """
import os

from receiver.clock import Clock

real_now = Clock.now
Clock.now = lambda self: real_now(self) - float(os.environ.get("SECONDS_AGO", 0))
"""

HANDLERS = """
import asyncio
import os

from receiver import Receiver, Reject, RetryLater

app = Receiver(schema="CREATE TABLE IF NOT EXISTS refunds (task TEXT)")


@app.on_update()
async def every():
    pass


@app.on_status("completed")
async def ended():
    pass


@app.on_status("completed", source="shop", max_attempts=4, backoff=3600)
async def refund(task, run):
    if task.id == "running" or (task.id == "broken-woken" and run.attempt == 3):
        await asyncio.Event().wait()
    if task.id == "rejected":
        raise Reject("no such order")
    if task.id == "broken-postponed" and run.attempt < 3:
        raise RetryLater(0)
    if task.id.startswith(("broken", "retrying", "failed", "discarded")):
        raise ValueError(f"the bank refused attempt {run.attempt}")
    run.write_on_success("INSERT INTO refunds VALUES (?)", [task.id])


@app.on_status("completed", source="shop", at_most_once=True)
async def charge(task):
    if task.id == "held":
        raise ConnectionError("no answer")
    if task.id == "running-at-most-once":
        await asyncio.Event().wait()


@app.on_failure()
async def reported():
    pass


@app.on_overdue()
async def late():
    pass


if not os.environ.get("WITHOUT_NOTIFY"):

    @app.on_status("completed", source="shop")
    async def notify(task):
        if task.id == "interrupted":
            await asyncio.Event().wait()
"""


def write(project, deliveries):
    """Returns every delivery with its answer, the one-task tokens, and what was sent."""
    (project.folder / "handlers.py").write_text(HANDLERS)
    (project.env["PYTHONPATH"] / "sitecustomize.py").write_text(SITECUSTOMIZE)
    real_now = Clock.now
    Clock.now = lambda self: real_now(self) - SECONDS_AGO
    history = _History(project)
    try:
        history.prune_a_task()
        history.interrupt_a_run()
        with project.sidecar() as sidecar:
            for each in deliveries:
                history.push(sidecar, each)
            sent = asyncio.run(history.call_the_agent(sidecar))
            history.reach_every_run_state(sidecar)
            sidecar.kill()
    finally:
        Clock.now = real_now
    return history.deliveries, history.tokens, sent


class _History:
    def __init__(self, project):
        self.project = project
        self.deliveries = []
        self.tokens = {}
        project.env |= {"SECONDS_AGO": SECONDS_AGO, "RECEIVER_RECONCILE_HOLD": "1h"}

    def push(self, sidecar, each):
        self.deliveries.append(each | {"answer": push(sidecar, each, self.tokens)})

    def complete(self, sidecar, task_id):
        self.push(sidecar, delivery(status(task_id, "completed", at=1), source="shop"))

    def wait_for(self, task_id, handler, state, attempt=1):
        def reached():
            runs = self.project.json("runs", "--task", task_id, "--handler", handler)
            return [run for run in runs if (run["state"], run["attempt"]) == (state, attempt)]

        return eventually(reached)[0]["id"]

    def prune_a_task(self):
        self.project.env["SECONDS_AGO"] += A_MONTH
        with self.project.sidecar() as sidecar:
            self.push(sidecar, delivery(artifact("pruned", "long ago"), key="old-key"))
            self.push(sidecar, delivery(status("pruned", "completed", at=1)))
            self.wait_for("pruned", "ended", "succeeded")
            sidecar.stop()
        self.project.env |= {"SECONDS_AGO": SECONDS_AGO, "RECEIVER_KEEP_PAYLOADS": "7d"}
        assert self.project.json("prune")["payloads"] == 1
        for name in ("bound", "unbound"):
            config = self.project.json("push-config", "--one-task", "--ref", f"order-{name}")
            self.tokens[name] = config["token"]

    def interrupt_a_run(self):
        """The next sidecar recovers the run, but lacks its handler, so it stays interrupted."""
        with self.project.sidecar() as sidecar:
            self.complete(sidecar, "interrupted")
            self.wait_for("interrupted", "notify", "running")
            sidecar.kill()
        self.project.env["WITHOUT_NOTIFY"] = "1"

    async def call_the_agent(self, sidecar):
        agent, app, sent = self.project.agent, self.project.app(), {}
        agent.failures = {"lost": 500, "refused": 503, "invalid": 400, "lost-then-refused": 500}
        for key in SENDS:
            first = len(agent.sends)
            with suppress(AgentError):
                sent[key] = await send(app, key)
            call = agent.sends[first]
            self.tokens[key] = call["configuration"]["taskPushNotificationConfig"]["token"]
            if key == "refused":
                sent["refused message id"] = call["message"]["messageId"]
        agent.failures["lost-then-refused"] = 503
        with suppress(AgentError):
            await send(app, "lost-then-refused")
        assert sum("lost-then-refused" in str(call) for call in agent.sends) > 1
        await asyncio.to_thread(self.wait_for, "labelled", "late", "succeeded")

        for task_id, code in (("reply-lost", 500), ("reply-refused", 503)):
            agent.tasks[task_id] = snapshot(task_id, "input-required", at=200, text="Which size?")
            agent.failures[task_id] = code
            with suppress(AgentError):
                await app.reply(task_id, task_id, key=task_id, source="billing")
            assert agent.sends[-1]["message"]["taskId"] == task_id

        agent.tasks["asked"] = snapshot("asked", "input-required", at=200, text="Which colour?")
        sent["reply"] = summary(await app.reply("asked", "blue", key="colour", source="billing"))

        agent.tasks["gone"] = None
        self.push(sidecar, delivery(status("gone", "working", at=1), source="billing"))
        await app.cancel("gone", source="billing")

        # A repeated chunk is doubtful, so the ending's runs wait for an agent that does not answer.
        task = "deferred"
        for body in (artifact(task, "a"), chunk(task, "b"), chunk(task, "b"), status(task, at=1)):
            self.push(sidecar, delivery(body, source="billing"))
        return sent

    def reach_every_run_state(self, sidecar):
        self.complete(sidecar, "succeeded")
        for task_id, handler, state, attempt in (
            ("retrying", "refund", "retrying", 1),
            ("broken-postponed", "refund", "retrying", 3),
            ("rejected", "refund", "rejected", 1),
            ("held", "charge", "held", 1),
            ("running", "refund", "running", 1),  # and a pending run behind it
            ("running-at-most-once", "charge", "running", 1),
        ):
            self.complete(sidecar, task_id)
            self.wait_for(task_id, handler, state, attempt)

        self.complete(sidecar, "discarded")
        self.project.json("discard", self.wait_for("discarded", "refund", "retrying"))

        self.complete(sidecar, "failed")
        for attempt in (1, 2, 3):
            self.project.json("retry", self.wait_for("failed", "refund", "retrying", attempt))
        self.wait_for("failed", "refund", "failed", 4)

        # A redelivery starts an attempt that does not count against `max_attempts`.
        self.complete(sidecar, "broken-woken")
        self.project.json("retry", self.wait_for("broken-woken", "refund", "retrying"))
        self.wait_for("broken-woken", "refund", "retrying", 2)
        self.complete(sidecar, "broken-woken")
        self.wait_for("broken-woken", "refund", "running", 3)
