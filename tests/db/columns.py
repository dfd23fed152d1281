"""A check, for all tests, that a statement's columns are its struct's fields."""

import threading
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from receiver.db.database import Transaction
from receiver.db.text import from_stored

_last = threading.local()
_fetch = Transaction.fetch


def _noting_names(names, rows):
    _last.names = tuple(names)
    return from_stored(names, rows)


async def _checked_fetch(self, row_type, name, /, **parameters):
    rows = await _fetch(self, row_type, name, **parameters)
    assert not rows or _last.names == row_type.__struct_fields__, f"{name} returns {_last.names}"
    return rows


@contextmanager
def checking_columns():
    with ExitStack() as stack:
        stack.enter_context(patch.object(Transaction, "fetch", _checked_fetch))
        for database in ["sqlite", *(["postgres"] if find_spec("asyncpg") else [])]:
            target = f"receiver.db.{database}_transaction.from_stored"
            stack.enter_context(patch(target, _noting_names))
        yield
