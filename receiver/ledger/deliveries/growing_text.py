"""Storing a text once, although each of a sender's snapshots repeats it with a little more.

A long text that begins with the previous one of its artifact, or of the task's statuses, is stored
as a difference: see stored.py. To keep the chain of bases short, every 32nd difference refers to
the 32nd before it.
"""

from hashlib import blake2b

from msgspec.structs import replace

from receiver.dedupe.state import LastText, TextPlace
from receiver.ledger.tasks.stored import wire_parts
from receiver.protocol.digest import digest
from receiver.protocol.events import ArtifactEvent, MessageEvent, Single
from receiver.protocol.model import Json

_SHORTEST = 256  # characters. A shorter text is not worth a second read.
_STRIDE = 32


def long_text(event: Single) -> tuple[str, str] | None:
    """The key of the event's `LastText`, and its text, if that may be a growing one."""
    if isinstance(event, ArtifactEvent):
        name, parts = event.artifact.id, () if event.append else event.artifact.parts
    else:
        message = event.message if isinstance(event, MessageEvent) else event.status.message
        name, parts = None, message.parts if message else ()
    text = "".join([part.text for part in parts if part.text])
    return (f"t{digest(name)}", text) if len(text) >= _SHORTEST else None


def shorten(
    body: Json, seq: int, text: str, last: LastText | None
) -> tuple[Json, int | None, LastText | None]:
    """What to store for a `StreamResponse`, the seq of its base if any, and the new `LastText`."""
    try:
        text_digest = _digest(text)
    except UnicodeEncodeError:  # half a character, which JSON might join with the next half
        return body, None, last
    this = TextPlace(seq=seq, length=len(text))
    whole = LastText(update=this, digest=text_digest, checkpoint=this)
    if last is None or _digest(text[: last.update.length]) != last.digest:
        return body, None, whole

    base, new = last.checkpoint, whole
    if last.since_checkpoint + 1 < _STRIDE:
        base = last.update
        new = replace(whole, checkpoint=last.checkpoint, since_checkpoint=last.since_checkpoint + 1)
    omitted, remaining = [], base.length
    for part in wire_parts(body):
        omitted.append(min(remaining, len(part.get("text", ""))))
        if omitted[-1]:
            part["text"] = part["text"][omitted[-1] :]
            remaining -= omitted[-1]
    return {"base": base.seq, "omitted": omitted, "rest": body}, base.seq, new


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
