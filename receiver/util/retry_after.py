"""Reads the `Retry-After` header of an agent or of a forward's endpoint."""

from datetime import UTC
from email.utils import parsedate_to_datetime


def seconds_to_wait(retry_after: str, now: float) -> float | None:
    """The header holds seconds or a date. None if it holds neither."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
