"""What the intake asks the ledger apart from recording."""

from receiver.db.database import Database


class Lookups:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def task_or_send(
        self, task_key: str, source: str, earliest: float, latest: float
    ) -> tuple[bool, bool]:
        """Whether the task is known, and whether a send between those times has no task yet."""
        ((is_known, is_sending),) = await self._db.rows(
            "task_or_send", key=task_key, source=source, earliest=earliest, latest=latest
        )
        return bool(is_known), bool(is_sending)

    async def names(self) -> set[str]:
        """The names under which the ledger was opened."""
        return set(await self._db.values("ledger_names"))

    async def add_name(self, name: str) -> None:
        await self._db.write(lambda tx: tx.run("add_ledger_name", name=name))

    async def is_generated(self, hashed: str) -> bool:
        """Whether a replica has generated the token with this hash."""
        return bool(await self._db.values("generated_token_exists", hash=hashed))

    async def add_generated(self, hashed: str) -> None:
        await self._db.write(lambda tx: tx.run("add_generated_token", hash=hashed))
