"""Digests of decoded values.

Ledgers store these, so the bytes that are hashed must never change. That is why the standard
library writes them: its spelling of floats and escapes is fixed.
"""

import json
from functools import lru_cache
from hashlib import blake2b
from typing import Any

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def digest(*values: Any) -> str:
    """32 hex digits for some JSON values. Pass a sender's numbers through `as_doubles` first."""
    return blake2b(_canonical(values).encode(), digest_size=16).hexdigest()


@lru_cache(maxsize=1024)
def task_key(source: str, task_id: str) -> str:
    return digest("task", source, task_id)


def as_doubles(value: Any) -> Any:
    """The value with every number a double, so that `3` is `3.0` and `true` is neither."""
    kind = type(value)
    if value and kind is dict:
        return {key: as_doubles(item) for key, item in value.items()}
    if kind is list:
        return [as_doubles(item) for item in value]
    if kind is int or kind is float:
        try:
            return value + 0.0  # also turns -0.0 into 0.0
        except OverflowError:
            return value
    return value
