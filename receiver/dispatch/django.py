"""In a program that uses Django, an attempt has database connections of its own, as a request has.

Django opens a connection for each thread, and closes it at the end of a request. Without that, a
handler's connection would stay open, and be used again after the database has restarted.
"""

import sys
from typing import Any

from msgspec.structs import replace

from receiver.dispatch.registry import Handler


def with_django_connections(handler: Handler) -> Handler:
    if "django.db" not in sys.modules:
        return handler

    def plain(**arguments: Any) -> Any:
        try:
            return handler.function(**arguments)
        finally:
            _close_connections()

    async def awaited(**arguments: Any) -> None:
        asgiref = sys.modules["asgiref.sync"]  # Django has imported it
        async with asgiref.ThreadSensitiveContext():  # one thread for this attempt's queries
            try:
                await handler.function(**arguments)
            finally:
                await asgiref.sync_to_async(_close_connections)()

    return replace(handler, function=awaited if handler.is_async else plain)


def _close_connections() -> None:
    if sys.modules["django.conf"].settings.configured:
        for connection in sys.modules["django.db"].connections.all(initialized_only=True):
            if not connection.in_atomic_block:  # as it is on the thread of an async TestCase
                connection.close()
