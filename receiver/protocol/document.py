"""A task's JSON form, which `/api`, `--json`, forwards and the dashboard share."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from receiver.protocol.model import Json, State, Task


def _means(description: str) -> Meta:
    return Meta(description=description)


class TaskDocument(Struct, frozen=True, kw_only=True):
    """A task as the ledger knows it."""

    task_id: Annotated[str | None, _means("Null if the answer was a message alone.")]
    source: str
    context_id: str | None
    ref: str | None
    topic: str | None
    account: str | None
    state: State
    text: Annotated[str, _means("The answer alone, wherever the agent put it.")]
    data: Annotated[Any, _means("The answer's data part, or its text if that is JSON, or null.")]
    files: Annotated[list[Json], _means("The answer's file parts, as A2A 1.0 JSON.")]
    question: Annotated[str | None, _means("The id of the question that awaits a reply, if any.")]
    question_text: str | None
    question_data: Any
    ended: Annotated[bool, _means("The task is over, and its artifacts have arrived.")]
    handled: Annotated[
        bool | UnsetType, _means("None of its runs is pending, running or retrying.")
    ] = UNSET
    overdue: Annotated[bool, _means("It missed its deadline, or its agent lost it.")]
    gone: Annotated[bool, _means("Its agent no longer knows it.")]
    pruned: Annotated[bool, _means("Its content is no longer in the ledger.")]
    error: Annotated[str | None, _means("Why it is no longer followed, if there is a fault.")]
    task: Annotated[Json, _means("The whole task, as A2A 1.0 JSON.")]


def task_document(task: Task) -> TaskDocument:
    """`msgspec.to_builtins` makes a dict of it. Only a waiter knows `handled`, and adds it."""
    question = task.question
    return TaskDocument(
        task_id=task.id or None,
        source=task.source,
        context_id=task.context_id,
        ref=task.ref,
        topic=task.topic,
        account=task.account,
        state=task.state,
        text=task.text,
        data=task.data,
        files=[part.to_dict() for part in task.files],
        question=question.id if question else None,
        question_text=question.text if question else None,
        question_data=question.data if question else None,
        ended=task.ended,
        overdue=task.overdue,
        gone=task.gone,
        pruned=task.pruned,
        error=task.error,
        task=task.to_dict(),
    )
