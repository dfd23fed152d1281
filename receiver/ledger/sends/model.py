"""Sends: their states, and the rules that need no I/O. A reply is a send that names a task."""

from enum import StrEnum

from msgspec import Struct

from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.digest import digest
from receiver.protocol.jsontext import parse
from receiver.protocol.model import Json

DAY = 86400.0  # for so long a send is tried, and an unsure one is repeated where that is safe


class SendState(StrEnum):
    QUEUED = "queued"  # stored, and waiting for its turn or its next try
    SENDING = "sending"  # a call is under way
    SENT = "sent"  # the agent has it
    REFUSED = "refused"  # the agent certainly did not start it, and it is no longer tried
    UNSURE = "unsure"  # the agent may have started it, and no task has been found
    DISCARDED = "discarded"  # it was given up


class Request(Struct, frozen=True, kw_only=True):
    """What a try needs besides the labels. The ledger stores it as JSON."""

    message: Json  # in A2A 1.0 JSON
    accepted_output_modes: list[str] | None = None
    may_push: bool = True  # False: no webhook serves the source
    is_only_reply: bool = False  # it is not sent if its question has another reply


class NewSend(Struct, frozen=True, kw_only=True, array_like=True):
    """A send that has been checked, and is ready to be stored."""

    key: str
    name: str
    source: str
    content: str  # digest
    ref: str | None = None
    topic: str | None = None
    deadline_at: float | None = None
    traceparent: str | None = None
    account: str = ""
    context_id: str | None = None
    reply_to: str | None = None
    question: int | None = None
    request: str
    batch: int | None = None
    place: int | None = None


class Send(Struct, frozen=True):
    """A row of ledger_sends, without its request. The migration describes the columns."""

    key: str
    name: str | None
    source: str
    content: str
    ref: str | None
    topic: str | None
    deadline_at: float | None
    traceparent: str | None
    account: str
    context_id: str | None
    reply_to: str | None
    question: int | None
    state: str
    owner: int | None
    tries: int
    refusals: int
    resends: int
    follow: str | None
    due_at: float
    tried_at: float | None
    unsure_at: float | None
    repeat_as: str | None
    repeat_until: float | None
    reported: int
    error: str | None
    task_key: str | None
    answer: str | None

    @property
    def labels(self) -> TaskLabels:
        account = self.account or None
        return TaskLabels(self.ref, self.topic, self.deadline_at, self.traceparent, account)

    @property
    def is_reply(self) -> bool:
        return self.reply_to is not None

    @property
    def has_failed(self) -> bool:
        """Whether nothing more will happen to it unless a person acts, or its task turns up."""
        is_given_up = self.state == SendState.UNSURE and bool(self.reported)
        return is_given_up or self.state in (SendState.REFUSED, SendState.DISCARDED)

    def read_answer(self) -> tuple[str | None, str | None, Json | None]:
        """The task id, the context id and the message with which the agent has answered."""
        task_id, context_id, message = parse(self.answer or "[null,null,null]")
        return task_id, context_id, message


class Try(Struct, frozen=True, kw_only=True):
    """What is stored just before a call."""

    id: str  # the hash of its one-task token
    follow: str  # "push", "stream", "poll", or "send": in the stream that answers the call
    labels: TaskLabels  # for the task that arrives with the token
    is_only_reply: bool
    repeat_as: str | None
    repeat_until: float | None


class Limits(Struct, frozen=True):
    """A source's limits on new sends, over all processes."""

    max_tasks: int | None = None
    rate: float | None = None  # sends a second


NO_LIMITS = Limits()


def send_key(source: str, name: str, kind: str = "send") -> str:
    return digest(source, kind, name)


def sends_topic(source: str) -> str:
    """Announced when a source's scheduler has a new send to look at."""
    return f"sends-{source}"


def state_after_failure(
    send: Send, *, may_have_started: bool, is_temporary: bool, has_caller: bool
) -> SendState:
    """What a send becomes when a try fails. `send` is its row before that try.

    A caller who waits is told of any refusal, so nothing may be tried behind its back.
    """
    if may_have_started:
        return SendState.UNSURE
    if is_temporary and not has_caller and send.state == SendState.QUEUED:
        return SendState.QUEUED
    return SendState.REFUSED if send.unsure_at is None else SendState.UNSURE
