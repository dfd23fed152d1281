"""`receiver show`."""

import sys
from collections.abc import AsyncIterator
from contextlib import suppress

import click
from msgspec import to_builtins
from msgspec.structs import asdict

from receiver.cli import output
from receiver.cli.filters import find_task, task_source_option
from receiver.cli.output import printable
from receiver.cli.target import Target, command
from receiver.errors import LedgerDamaged, NotFound
from receiver.ledger.ledger import Ledger
from receiver.ledger.reports.rows import SendRow, TaskRow, TimelineRun, TimelineUpdate
from receiver.ledger.runs.model import NOTICE_KINDS, RunState
from receiver.protocol.document import task_document
from receiver.protocol.model import Json, Message, Task


@command()
@click.argument("task_id", metavar="TASK|KEY")
@task_source_option
async def show(target: Target, task_id: str, source: str | None) -> None:
    """Show a task, with its answer, updates, runs and errors. Or show a send, by its key."""
    async with target.open() as components:
        reports, sources = components.ledger.reports, components.settings.sources
        if not await reports.find(task_id, [source] if source else sources):
            with suppress(NotFound):
                send = await reports.sends.find(task_id, source, sources)
                _print_send(send, await reports.sends.content(send), target.as_json)
                return
        row = await find_task(components, task_id, source)
        task = await load_task(components.ledger, row)
        updates = _updates(components.ledger, row.number)
        if target.as_json:
            head: Json = {  # which the row gives even for a task that cannot be read
                "task": None,
                "source": row.source,
                "ref": row.ref,
                "topic": row.topic,
                "deadline_at": row.deadline_at,
                "overdue": row.overdue_at is not None,
                "answer": task and task.text,
                "pruned": row.pruned,
                "gone": row.gone_at is not None,
            }
            head |= to_builtins(task_document(task)) if task else {}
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


async def _updates(ledger: Ledger, number: int) -> AsyncIterator[TimelineUpdate]:
    after: int | None = 0
    while after is not None and (timeline := await ledger.reports.timeline_at(number, after=after)):
        for update in timeline.updates:
            yield update
        after = timeline.next


def _print_send(send: SendRow, message: Message | None, as_json: bool) -> None:
    if as_json:
        return output.print_json(asdict(send) | {"message": message and message.to_dict()})
    facts = {
        "Reply" if send.is_reply else "Send": send.key,
        "State": send.state,
        "Source": send.source,
        "Ref": send.ref,
        "Topic": send.topic,
        "Account": send.account,
        "Task": send.task_id,
        "Queued": output.moment(send.queued_at),
        "Changed": output.moment(send.changed_at),
        "Tries": str(send.tries),
        "Error": send.error,
    }
    output.print_facts(facts.items())
    for part in message.parts if message else ():
        output.print_facts([("Content", part.text or output.to_json(part.to_dict()))])


def _print_task(row: TaskRow, task: Task | None) -> None:
    def when(moment: float | None, words: str = "") -> str | None:
        return None if moment is None else words + output.moment(moment)

    facts = {
        "Task": row.task_id,
        "State": row.state or "unknown",
        "Source": row.source,
        "Context": row.context_id,
        "Ref": row.ref,
        "Topic": row.topic,
        "Account": row.account,
        "Deadline": when(row.deadline_at),
        "Overdue": when(row.overdue_at, "since "),
        "Gone": when(row.gone_at, "its agent has not known it since "),
        "Error": row.error,
        "Pruned": "its payloads are deleted; its duplicates are still recognised" * row.pruned,
        "Next": row.continued_by and f"it goes on as the task {row.continued_by}",
    }
    if task and (question := task.question):
        facts["Question"] = question.id
        facts["Asks"] = question.text
        facts["Data"] = None if question.data is None else output.to_json(question.data)
    elif task:
        facts["Answer"] = task.text
    output.print_facts(facts.items())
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
