"""Reading the timestamps of statuses, and telling which of two is certainly the later."""

import re
from datetime import UTC, datetime, timedelta

from msgspec import Struct

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME = re.compile(
    r"[T _]\d\d(?P<minutes>:?\d\d)?(?P<seconds>:?\d\d)?[.,]?(?P<fraction>\d*) ?(?P<zone>[Z+-])?"
)
_MICROSECOND = timedelta(microseconds=1)


class Timestamp(Struct, frozen=True):
    """A time, with the sender's spelling, which shows its precision and whether it has a zone."""

    moment: datetime
    text: str


def parse_time(text: str) -> datetime | None:
    """An ISO 8601 time in UTC, or None if it is unreadable. A time without a zone counts as UTC."""
    try:
        moment = datetime.fromisoformat(text.upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def is_calendar_time(moment: datetime, text: str) -> bool:
    """False for digits alone, and for the zero dates that Go, .NET and protobuf send as "unset"."""
    return moment.year > 1 and moment != _EPOCH and not text.replace(".", "", 1).isdigit()


def is_later(one: Timestamp | None, other: Timestamp | None) -> bool | None:
    """Whether `one` is later than `other`. None if the two do not tell."""
    if one is None or other is None or one.moment == other.moment:
        return None
    if len(one.text) == len(other.text) and one.text[-1] == other.text[-1] == "Z":
        return one.moment > other.moment  # the usual case: one sender, one format
    (step, zoned), (other_step, other_zoned) = _form(one.text), _form(other.text)
    step = max(step, other_step)
    steps, other_steps = (one.moment - _EPOCH) // step, (other.moment - _EPOCH) // step
    return None if zoned != other_zoned or steps == other_steps else steps > other_steps


def _form(text: str) -> tuple[timedelta, bool]:
    """The smallest step that the text can show, and whether it names a zone."""
    time = _TIME.search(text.upper())
    if time is None:
        return timedelta(days=1), False
    if time["seconds"]:
        step = _MICROSECOND * 10 ** max(0, 6 - len(time["fraction"]))
    else:
        step = timedelta(minutes=1 if time["minutes"] else 60)
    return step, time["zone"] is not None
