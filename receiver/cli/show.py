"""`receiver show`."""

import sys
from collections.abc import AsyncIterator

import click

from receiver.cli import output
from receiver.cli.filters import ambiguous_task, unknown_task
from receiver.cli.output import printable
from receiver.cli.target import Target, json_option, with_target
from receiver.ledger.ledger import Ledger
from receiver.ledger.report_rows import TaskRow, Timeline, TimelineRun, TimelineUpdate
from receiver.ledger.runs.model import RunState
from receiver.protocol.model import Task
from receiver.wiring import Components


@click.command()
@click.argument("task_id", metavar="TASK")
@click.option("--source", metavar="NAME", help="The task's source, if several have this id.")
@json_option
@with_target
async def show(target: Target, task_id: str, source: str | None, as_json: bool) -> None:
    """Show a task, with its updates, runs and errors."""
    async with target.open() as components:
        timeline = await _find(components, task_id, source)
        row = timeline.task
        task = await components.ledger.tasks.load(row.source, task_id)
        updates = _updates(components.ledger, timeline)
        if as_json:
            head = {
                "task": task and task.to_dict(),
                "source": row.source,
                "ref": row.ref,
                "pruned": row.pruned,
                "gone": row.gone_at is not None,
            }
            sys.stdout.write(output.to_json(head).removesuffix("}") + ', "updates": ')
            await output.print_json_array(updates, end="}\n")
            return
        _print_task(row, task)
        async for update in updates:
            _print_update(update)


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
    for label, value in (("Source", row.source), ("Context", row.context_id), ("Ref", row.ref)):
        if value:
            print(f"{label:8}  {printable(value)}")
    if row.gone_at is not None:
        print(f"Gone      its agent has not known it since {output.moment(row.gone_at)}")
    if row.pruned:
        print("Pruned    its payloads are deleted; its duplicates are still recognised")
    for artifact in task.artifacts if task else ():
        content = artifact.text or output.count(len(artifact.parts), "part") + " without text"
        print(f"Artifact  {printable(artifact.name or artifact.id)}: {printable(content, 300)}")
    print()


def _print_update(update: TimelineUpdate) -> None:
    line = f"{update.seq:3}  {output.moment(update.received_at)}  "
    line += output.word(update.state or update.kind)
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
