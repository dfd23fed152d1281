"""The base of the ledger's parts, each of which reads and changes one kind of row."""

from receiver.db.database import Database
from receiver.util.clock import Clock


class Store:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._db = db
        self._clock = clock
