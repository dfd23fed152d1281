"""What the ledger keeps about each source's agent."""

from msgspec import Struct
from msgspec.structs import replace

from receiver.ledger.store import Store


class AgentStatus(Struct, frozen=True):
    """How a source's agent is reached, and what is wrong. None stands for "not known yet"."""

    source: str
    name: str | None = None  # from its card
    binding: str | None = None  # "JSONRPC" or "HTTP+JSON"
    version: str | None = None  # "1.0" or "0.3"
    updates: str | None = None  # "push", "stream" or "poll"
    last_error: str | None = None  # None while calls succeed
    failing_since: float | None = None


class AgentRecords(Store):
    async def all(self) -> list[AgentStatus]:
        return [
            replace(each, name=each.name, last_error=each.last_error)
            for each in await self._db.fetch(AgentStatus, "all_agents")
        ]

    async def profile(self, source: str) -> str | None:
        return next(iter(await self._db.values("agent_profile", source=source)), None)

    async def save_profile(self, status: AgentStatus, profile: str) -> None:
        await self._write(
            "save_agent_profile",
            source=status.source,
            profile=profile,
            name=status.name,
            binding=status.binding,
            version=status.version,
            updates=status.updates,
        )

    async def note_failure(self, source: str, error: str) -> None:
        now = self._clock.now()
        await self._write("note_agent_failure", source=source, error=error, now=now)

    async def note_success(self, source: str) -> None:
        if await self._db.values("agent_is_failing", source=source):
            await self._write("note_agent_success", source=source)

    async def note_pushes(self, source: str, *, arrive: bool) -> None:
        await self._write("note_agent_pushes", source=source, arrive=int(arrive))

    async def _write(self, statement: str, **parameters: object) -> None:
        await self._db.write(lambda tx: tx.run(statement, **parameters))
