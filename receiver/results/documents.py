"""The JSON form of a result, which `/api` and `--json` share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from receiver.protocol.model import State
from receiver.results.results import Step


class TaskDocument(Struct, frozen=True, kw_only=True):
    """A task as the ledger knows it."""

    task_id: Annotated[str | None, Meta(description="Null if the answer was a message alone.")]
    source: str
    context_id: str | None
    ref: str | None
    topic: str | None
    state: State
    text: Annotated[str, Meta(description="The agent's answer, wherever the agent put it.")]
    question: Annotated[
        str | None, Meta(description="The id of the question that awaits a reply, if any.")
    ]
    ended: Annotated[bool, Meta(description="The task is over, and its artifacts have arrived.")]
    handled: Annotated[bool, Meta(description="None of its runs is pending, running or retrying.")]
    overdue: Annotated[bool, Meta(description="It missed its deadline, or its agent lost it.")]
    pruned: Annotated[bool, Meta(description="Its content is no longer in the ledger.")]
    task: Annotated[dict[str, Any], Meta(description="The whole task, as A2A 1.0 JSON.")]


def task_document(step: Step) -> TaskDocument:
    task, progress = step.task, step.progress
    assert task
    return TaskDocument(
        task_id=task.id or None,
        source=task.source,
        context_id=task.context_id,
        ref=task.ref,
        topic=task.topic,
        state=task.state,
        text=task.text,
        question=progress.question_id if step.awaits_reply else None,
        ended=progress.ended,
        handled=not progress.has_open_runs,
        overdue=task.overdue,
        pruned=task.pruned,
        task=task.to_dict(),
    )
