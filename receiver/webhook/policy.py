"""The text of GET /idempotency: the rules in force, for whoever writes a sender."""

from receiver.settings import Settings

_TEXT = """\
How this receiver treats repeated deliveries

It is safe to send a push again, except an appended chunk with neither a generation nor a sender
key. Each distinct update is recorded once, and a handler that has succeeded on it does not get it
again.

Values are compared, not bytes: key order, spacing and the A2A version make no difference. Each
source is compared only with itself.

Answers
- 202: something new is on disk. With "result": "spooled", it will be recorded from there.
- 200: nothing was new. "outcome" says how the handlers fared: pending, succeeded or failed.
- 408, 409, 429, 503: nothing was kept. Send it again, after Retry-After if that is given.
- Any other: sending the same again will not help.

What counts as a duplicate
- A status with the same task, state, timestamp, message, generation and metadata.
- A terminal state that the task has reached before, whatever its timestamp. If its message has
  other parts, it is kept as stale.
- A status with no timestamp, message id or generation, while it is the current one or once the
  task has ended. Otherwise its repeat is a new turn, marked ambiguous.
- An artifact or chunk with the same id, content, append flag and generation, once the task has
  ended or if it has a generation. Without one, a whole artifact or first chunk is a duplicate
  while the current content begins with it.
- {chunks}
- A message with the same messageId and content, or without an id, the same content.
- A whole task, as far as it says nothing new.
Once two different events of a task share a generation, its generations are ignored.
A status that is certainly older than the current one is recorded as stale, and does not replace it.

Sender keys
- Idempotency-Key, or else webhook-id, names a delivery. Send one to make repeated chunks exact.
- Where signatures are verified, webhook-id names it, since Idempotency-Key is not signed.
- The same key with the same content is a duplicate. With other content it gets 422.
- A request that has waited {key_wait} for an earlier one with its key gets 409.
- A new key does not make a known update new, unless its repeat would have been ambiguous.

Limits
- A body has at most {s.max_body_bytes:,} bytes (413), and arrives within {body_timeout} (408).
- A task has at most {s.max_task_bytes:,} bytes. Beyond that, only its ending is taken (413).
- A body may be compressed with gzip, and no other way (415). The limit also holds for its content.
- Headers have at most {s.max_header_bytes:,} bytes (431), and arrive within {header_timeout} (408).
- JSON is nested at most {s.max_depth} deep (400).
- An id has at most {s.max_id_length:,} characters (400).
- This source may make {rate:,} deliveries a second (429).
- At most {s.max_waiting_bytes:,} bytes of bodies wait to be committed (503).

Retention
- An ended task's payloads are kept for {keep_payloads} after it was last heard of.
- Its duplicates and sender keys are recognised for {keep_keys}. After that, a repeat is new.
"""

_CHUNKS = {
    "keep": "Not an appended chunk that repeats without a generation or sender key: it is kept as\n"
    "  new and marked ambiguous, unless the last new chunk had lastChunk.",
    "collapse": "An appended chunk without a generation or sender key that equals the one before.",
}
_PERIODS = ("key_wait", "body_timeout", "header_timeout", "keep_payloads", "keep_keys")


def describe(settings: Settings, source_name: str) -> str:
    source = settings.source(source_name)
    return _TEXT.format(
        s=settings,
        chunks=_CHUNKS[source.repeated_chunks],
        rate=source.rate_limit or settings.rate_limit,
        **{name: _in_words(getattr(settings, name)) for name in _PERIODS},
    )


def _in_words(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    whole = ((seconds / size, unit) for unit, size in units if seconds and seconds % size == 0)
    count, unit = next(whole, (seconds, "second"))
    return f"{count:.10g} {unit}{'' if count == 1 else 's'}"
