"""`enqueue(connection=)` in a harness, whose ledger is not in the test's database."""

import secrets
from collections.abc import Callable
from typing import Any

from receiver.ledger.sends.model import NewSend


class Transactions:
    """Holds each send until its transaction has committed."""

    def __init__(self) -> None:
        self._committed: list[NewSend] = []
        self._in_django: list[tuple[Any, Callable[[], None]]] = []

    def add(self, connection: Any, send: NewSend) -> None:
        def commit() -> None:
            self._committed.append(send)

        if on_commit := getattr(connection, "on_commit", None):
            on_commit(commit)
            self._in_django.append((on_commit.__self__, commit))  # not the thread's proxy
            return
        # psycopg has no such hook, but a session hears its own notification once it has committed.
        channel = f"harness_{secrets.token_hex(8)}"
        connection.add_notify_handler(lambda heard: commit() if heard.channel == channel else None)
        connection.execute(f"LISTEN {channel}")
        connection.execute(f"NOTIFY {channel}")

    def take(self) -> list[NewSend]:
        """A `TestCase` never commits, so there it is enough that a send was not rolled back."""
        while self._in_django:
            connection, commit = self._in_django.pop(0)
            hooks = connection.run_on_commit
            if waiting := next((hook for hook in hooks if hook[1] is commit), None):
                hooks.remove(waiting)
                commit()
        taken, self._committed = self._committed, []
        return taken
