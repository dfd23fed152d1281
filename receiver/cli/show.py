"""`receiver show`."""

import sys
from collections.abc import AsyncIterator

import click

from receiver.cli import output
from receiver.cli.filters import ambiguous_task, unknown_task
from receiver.cli.output import printable
from receiver.cli.target import Target, json_option, with_target
from receiver.errors import LedgerDamaged
from receiver.ledger.ledger import Ledger
from receiver.ledger.reports.rows import TaskRow, Timeline, TimelineRun, TimelineUpdate
from receiver.ledger.runs.model import NOTICE_KINDS, RunState
from receiver.protocol.model import Task
from receiver.wiring import Components


@click.command()
@click.argument("task_id", metavar="TASK")
@click.option("--source", metavar="NAME", help="The task's source, if several have this id.")
@json_option
@with_target
async def show(target: Target, task_id: str, source: str | None, as_json: bool) -> None:
    """Show a task, with its answer, updates, runs and errors."""
    async with target.open() as components:
        timeline = await _find(components, task_id, source)
        row = timeline.task
        task = await load_task(components.ledger, row)
        updates = _updates(components.ledger, timeline)
        if as_json:
            head = {
                "task": task and task.to_dict(),
                "source": row.source,
                "ref": row.ref,
                "topic": row.topic,
                "deadline_at": row.deadline_at,
                "overdue": row.overdue_at is not None,
                "answer": task and task.text,
                "pruned": row.pruned,
                "gone": row.gone_at is not None,
            }
            sys.stdout.write(output.to_json(head).removesuffix("}") + ', "updates": ')
            await output.print_json_array(updates, end="}\n")
            return
        _print_task(row, task)
        async for update in updates:
            _print_update(update)


async def load_task(ledger: Ledger, row: TaskRow) -> Task | None:
    """None if a stored payload cannot be read, so that the rest can still be shown."""
    try:
        return await ledger.tasks.load(row.source, row.task_id or "")
    except LedgerDamaged:
        return None


async def _find(components: Components, task_id: str, source: str | None) -> Timeline:
    async def among(sources: list[str]) -> list[Timeline]:
        return [t for s in sources if (t := await components.ledger.reports.timeline(s, task_id))]

    found = await among([source] if source else list(components.settings.sources))
    if not found and not source:  # The ledger may know sources that these settings do not.
        found = await among(await components.ledger.reports.sources_of(task_id))
    if not found:
        raise unknown_task(task_id)
    if len(found) > 1:
        raise ambiguous_task(task_id, [timeline.task.source for timeline in found])
    return found[0]


async def _updates(ledger: Ledger, timeline: Timeline | None) -> AsyncIterator[TimelineUpdate]:
    while timeline is not None:
        for update in timeline.updates:
            yield update
        if timeline.next is None:
            return
        timeline = await ledger.reports.timeline_at(timeline.task.number, after=timeline.next)


def _print_task(row: TaskRow, task: Task | None) -> None:
    print(f"Task      {printable(row.task_id or '')}")
    print(f"State     {output.word(row.state or 'unknown')}")
    labels = {"Source": row.source, "Context": row.context_id, "Ref": row.ref, "Topic": row.topic}
    for label, value in labels.items():
        if value:
            print(f"{label:8}  {printable(value)}")
    if row.deadline_at is not None:
        print(f"Deadline  {output.moment(row.deadline_at)}")
    if row.overdue_at is not None:
        print(f"Overdue   since {output.moment(row.overdue_at)}")
    if row.gone_at is not None:
        print(f"Gone      its agent has not known it since {output.moment(row.gone_at)}")
    if row.pruned:
        print("Pruned    its payloads are deleted; its duplicates are still recognised")
    if task and task.text:
        print(f"Answer    {printable(task.text, 1000)}")
    for artifact in task.artifacts if task else ():
        content = artifact.text or output.count(len(artifact.parts), "part") + " without text"
        print(f"Artifact  {printable(artifact.name or artifact.id)}: {printable(content, 300)}")
    print()


def _print_update(update: TimelineUpdate) -> None:
    line = f"{update.seq:3}  {output.moment(update.received_at)}  "
    line += output.word(update.state or update.kind)
    if update.kind == "failure" and update.payload:
        failure = update.payload
        line += printable(f" notice: the run {failure['run_id']} is {failure['state']}")
    elif update.kind in NOTICE_KINDS:
        line += " notice"
    if update.text:
        line += f": {printable(update.text, 100)}"
    line += " (stale)" * update.stale + " (ambiguous)" * update.ambiguous
    if update.duplicates:
        line += f" ({output.count(update.duplicates, 'duplicate')})"
    print(line)
    for run in update.runs:
        _print_run(run)


def _print_run(run: TimelineRun) -> None:
    line = f"       {output.word(run.state, 9)}  {printable(run.id)}"
    if run.attempt > 1 or run.failures:
        line += f", {output.count(run.attempt, 'attempt')}"
    if run.state == RunState.RETRYING and run.due_at:
        line += f", next at {output.moment(run.due_at)}"
    print(line)
    for failure in run.failures:
        when = output.moment(failure.failed_at)
        print(f"         attempt {failure.attempt} at {when}: {printable(failure.error, 500)}")
    if run.failures and run.state not in (RunState.SUCCEEDED, RunState.DISCARDED):
        latest = max(run.failures, key=lambda failure: failure.attempt)
        for text in latest.traceback.splitlines():
            print(f"           {printable(text)}")
