"""`receiver watch`, and the waiting part of `receiver send --wait`."""

import re
from contextlib import aclosing

import click

from receiver import logs
from receiver.agents.sent import Sent
from receiver.cli import output
from receiver.cli.filters import find_task, task_source_option
from receiver.cli.process import fail_if
from receiver.cli.target import Target, command
from receiver.protocol.model import ArtifactUpdate, State, StatusUpdate, Task, Update
from receiver.results import Results, Step, Watched

_NOT_LAYOUT = re.compile(r"(?:[^\r\n\t]|\r(?!\n))+")


@command()
@click.argument("task_id", metavar="TASK")
@task_source_option
async def watch(target: Target, task_id: str, source: str | None) -> None:
    """Print a task's progress until it ends, then its answer.

    Progress goes to standard error and the answer to standard output. It exits with 1 unless the
    task is completed.
    """
    async with target.open() as components:
        task = Sent(task_id, None, source=(await find_task(components, task_id, source)).source)
        await watch_task(target, components.results, task)


async def watch_task(
    target: Target, results: Results, sent: Sent, *, stop_at_question: bool = False
) -> None:
    """Print progress, then the answer. Exits with 1 unless the task is completed.

    `stop_at_question` stops at a question that is left without a reply by its handlers.
    """

    def is_last(step: Step) -> bool:
        progress = step.progress
        unanswered = stop_at_question and step.awaits_reply and not progress.has_open_runs
        return (
            progress.ended or bool(progress.problem) or unanswered
        ) and not progress.has_more_updates

    target.log_only_problems()
    watched = Watched.of(sent, None)
    if sent.task_id is not None:
        _tell("task", sent.task_id)
    noted_question = None
    async with aclosing(results.steps(watched, updates_after=0, load_if=is_last)) as steps:
        async for step in steps:
            for update in step.progress.updates:
                _tell_update(update)
            if step.task:
                break
            if step.awaits_reply and step.progress.status_seq != noted_question:
                noted_question = step.progress.status_seq
                output.note("Waiting for a handler or a person to reply.")
    assert step.task
    if target.as_json:
        output.print_json(step.document())
    elif step.progress.ended:
        _print_answer(step.task)
    if problem := _problem(step.task, step):
        output.note(problem)
    fail_if(step.task.state != State.COMPLETED)


def _tell_update(update: Update) -> None:
    if update.stale:
        return
    if isinstance(update, StatusUpdate):
        _tell(update.state, update.text)
    elif isinstance(update, ArtifactUpdate):
        _tell("chunk" if update.append else "artifact", update.text or update.artifact.id)
    else:
        _tell("message", update.text)


def _tell(label: str, text: str) -> None:
    output.note(f"{label:14} {output.printable(text, 200)}".rstrip())


def _print_answer(task: Task) -> None:
    """Its text with line breaks and tabs kept. An answer without text is given as JSON."""
    if not task.text and task.data is not None:
        output.print_json(task.data)
    elif task.text:
        text = _NOT_LAYOUT.sub(lambda match: logs.printable(match[0]), task.text)
        print(text.removesuffix("\n"))


def _problem(task: Task, step: Step) -> str | None:
    if task.pruned:
        return f"The task is {task.state}, but its content is no longer in the ledger."
    if step.progress.ended:
        return None if task.state == State.COMPLETED else f"The task ended as {task.state}."
    if step.progress.problem:
        return f"The task will not go on: {output.printable(step.progress.problem)}."
    return "The agent asks a question that has no reply. The task is still open."
