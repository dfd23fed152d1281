"""Reads the `Retry-After` header of an agent or of a forward's endpoint."""

import re
from datetime import UTC
from email.utils import parsedate_to_datetime

_YEAR = 365 * 86400.0  # a later time might not fit in a datetime


def seconds_to_wait(retry_after: str, now: float) -> float | None:
    """The header holds seconds or a date. None if it holds neither."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return min(float(retry_after), _YEAR)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return min(max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now), _YEAR)
