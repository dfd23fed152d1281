"""Counting the SQL statements of a lone push and its outcome, apart from BEGIN and COMMIT."""

import asyncio
from contextlib import ExitStack
from unittest.mock import patch

from structlog.testing import capture_logs

from receiver import Receiver
from receiver.db.sqlite_transaction import SqliteTransaction
from receiver.settings import Settings
from tests.bench import workload


async def of_lone_pushes(ledger):
    """For each update of one task, the names of the statements that it took."""
    app, names, handled = Receiver(), [], asyncio.Queue()
    app.on_update(name="work")(lambda update: None)

    def noting(method):
        def noted(tx, name, /, **parameters):
            names[-1].append(name)
            return method(tx, name, **parameters)

        return noted

    with ExitStack() as stack:
        stack.enter_context(capture_logs())
        # Periodic work belongs to no push.
        stack.enter_context(patch("receiver.dispatch.dispatcher._REVIEW_INTERVAL", 3600))
        stack.enter_context(patch("receiver.db.sqlite_wakeups.RECHECK_INTERVAL", 3600))
        async with app._open(Settings(ledger=str(ledger)), dispatch=True) as components:
            components.attempt_observers.append(handled.put_nowait)
            await components.dispatcher.drain()
            [task] = workload.lifecycles(1, repeats=False)
            run, change = noting(SqliteTransaction.run), noting(SqliteTransaction.change)
            with patch.multiple(SqliteTransaction, run=run, change=change):
                for delivery in task:
                    names.append([])
                    await components.intake.receive(delivery.body, source="default")
                    await handled.get()
    return names
