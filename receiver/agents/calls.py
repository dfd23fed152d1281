"""Checking a caller's arguments, and making of them a send that is ready to be stored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

from msgspec.structs import asdict

from receiver.client import messages
from receiver.errors import InvalidPayload, SetupError
from receiver.ledger.sends.model import NewSend, Request, send_key
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.digest import digest, task_key
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import Content, present
from receiver.settings import DEFAULT_SOURCE, Settings
from receiver.util import tracing

Text = TypeVar("Text", str, str | None)

_CENTURY = 100 * 365 * 86400.0  # a later time might not fit a date


class LabelOptions(TypedDict, total=False):
    """What a caller may say about a task."""

    source: str
    ref: str | None
    topic: str | None
    deadline: float | None
    account: str | None


class SendOptions(LabelOptions, total=False):
    """The options of `send`, `enqueue` and `send_on_success`."""

    context_id: str | None
    metadata: Mapping[str, Any] | None
    extensions: Sequence[str] | None
    reference_task_ids: Sequence[str] | None
    accepted_output_modes: Sequence[str] | None


def new_send(
    settings: Settings,
    now: float,
    content: Content,
    key: str,
    /,
    *,
    may_push: bool = True,
    **options: Unpack[SendOptions],
) -> NewSend:
    """Raises `InvalidPayload` or `SetupError` for a send that could never be made."""
    if unknown := options.keys() - SendOptions.__optional_keys__:
        raise TypeError(f"a send has no option {min(unknown)!r}")
    source = options.get("source", DEFAULT_SOURCE)
    require_agent(settings, source)
    require_text("key", key)
    labels, stored_key = task_labels(options, now), send_key(source, key)
    message = messages.user_message(
        stored_key,
        content,
        contextId=options.get("context_id"),
        metadata=options.get("metadata"),
        extensions=_texts("extensions", options.get("extensions")),
        referenceTaskIds=_texts("reference_task_ids", options.get("reference_task_ids")),
    )
    modes = _texts("accepted_output_modes", options.get("accepted_output_modes"))
    # The deadline is left out, since a caller who repeats the call may have less time left.
    # Ledgers hold this digest, so an option that is not given must not change it.
    given = [labels.topic, present(account=labels.account, modes=modes)]
    request = Request(message=message, accepted_output_modes=modes, may_push=may_push)
    return NewSend(
        key=stored_key,
        name=_plain(key),
        source=_plain(source),
        content=digest(message, labels.ref, *filter(None, given)),
        ref=labels.ref,
        topic=labels.topic,
        deadline_at=labels.deadline_at,
        traceparent=labels.traceparent,
        account=labels.account or "",
        context_id=message.get("contextId"),
        request=_encode(settings, source, request),
    )


def new_reply(
    settings: Settings,
    content: Content,
    key: str,
    *,
    source: str,
    task_id: str,
    labels: TaskLabels,
    seq: int,
    question: str | int | None,
) -> NewSend:
    """A reply to the status at `seq`. `question` is what the caller has named it by, if at all."""
    stored_key = send_key(source, key, "reply")
    message = messages.user_message(stored_key, content, taskId=task_id)
    if isinstance(question, int):
        identity = digest(task_id)  # a handler may word its answer differently on each attempt
    else:
        identity = digest(message) if question is None else digest(message, question)
    request = Request(message=message, is_only_reply=question is not None)
    return NewSend(
        key=stored_key,
        name=_plain(key),
        source=_plain(source),
        content=identity,
        ref=labels.ref,
        topic=labels.topic,
        account=labels.account or "",
        reply_to=task_key(source, task_id),
        question=seq,
        request=_encode(settings, source, request),
    )


def task_labels(options: LabelOptions, now: float) -> TaskLabels:
    """The labels for a task, with the caller's trace. `deadline` is in seconds from `now`."""
    ref, topic, deadline = options.get("ref"), options.get("topic"), options.get("deadline")
    if not isinstance(ref, str | None):
        raise InvalidPayload(f"ref must be text, not {type(ref).__name__}")
    if topic is not None:
        require_text("topic", topic)
    if (account := options.get("account")) is not None:
        require_text("account", account)
        if len(account) > 200 or not account.isprintable():
            raise InvalidPayload("account must be printable text of at most 200 characters")
    if deadline is not None and (
        isinstance(deadline, bool)
        or not isinstance(deadline, int | float)
        or not 0 <= deadline < math.inf
    ):
        raise InvalidPayload(f"deadline must be a number of seconds from now, not {deadline!r}")
    deadline_at = None if deadline is None else now + min(deadline, _CENTURY)
    return TaskLabels(_plain(ref), _plain(topic), deadline_at, tracing.context(), _plain(account))


def require_agent(settings: Settings, source: str) -> None:
    if settings.source(source).agent is None:
        raise SetupError(
            f"the source {source!r} has no agent. Set `agent` under [sources.{source}] in "
            "receiver.toml to the agent's URL"
        )


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise InvalidPayload(f"{name} must be text that is not empty, not {value!r:.80}")


def _plain(text: Text) -> Text:
    """Of the type `str` itself, where the caller has passed a subclass such as an enum's."""
    return text and str.__str__(text)


def _texts(name: str, values: Sequence[str] | None) -> list[str] | None:
    if not isinstance(values, list | tuple | None):
        raise InvalidPayload(f"{name} must be a list of texts, not {values!r:.80}")
    for value in values or ():
        require_text(f"each of {name}", value)
    return list(values) if values else None


def _encode(settings: Settings, source: str, request: Request) -> str:
    if version := settings.source(source).agent_protocol:
        messages.check_spelling(request.message, version)
    encoded = dumps(asdict(request))
    # An agent keeps the message in its task, and may repeat it in every answer and push.
    if (size := len(encoded.encode())) > settings.max_body_bytes:
        raise InvalidPayload(
            f"the message takes {size:,} bytes as JSON, so an answer that repeats it could never "
            f"fit max_body_bytes ({settings.max_body_bytes:,}). Send a large file by its URL"
        )
    return encoded
