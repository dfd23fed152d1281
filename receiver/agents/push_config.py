"""Where an agent posts a task's updates and with which token, and whether its pushes arrive."""

import time
from typing import Any

from receiver.agents.calls import task_labels
from receiver.errors import InvalidPayload, SetupError
from receiver.intake.intake import Receipt
from receiver.intake.ledger_files import share_token
from receiver.ledger.ledger import Ledger
from receiver.protocol.digest import digest
from receiver.protocol.model import Json
from receiver.settings import Settings, source_tokens
from receiver.util.background import Jobs

_RECHECK_AFTER = 1.0  # seconds


async def push_config(
    settings: Settings,
    ledger: Ledger,
    *,
    source: str,
    one_task: bool,
    ref: str | None,
    topic: str | None = None,
    deadline: float | None = None,
    protocol: str | None = None,
) -> dict[str, Any]:
    """The config for a caller who talks to the agent with a client of their own.

    With `protocol`, it has `authentication` too, which A2A 1.0 and 0.3 spell differently.
    """
    expected_only = settings.source(source).expected_only
    url = settings.push_url(source)
    if protocol not in (None, "1.0", "0.3"):
        raise SetupError(f'protocol must be "1.0" or "0.3", not {protocol!r}')
    try:
        labels = task_labels({"ref": ref, "topic": topic, "deadline": deadline}, ledger.clock.now())
    except InvalidPayload as error:
        raise SetupError(str(error)) from None

    config = {"id": digest("push config", url), "url": url}
    if one_task:
        token = await ledger.tokens.issue(source, labels=labels)
        config |= {"id": digest("push config", token), "token": token}
    else:
        for name, label in {"ref": ref, "topic": topic, "deadline": deadline}.items():
            if label is not None:
                raise SetupError(f"a {name} belongs to one task, so it needs a one-task token")
        if expected_only:
            raise SetupError(f"the source {source} has expected_only: ask for a one-task token")
        if shared := source_tokens(settings, source):
            config["token"] = shared[0]
            await share_token(ledger, settings, source)
    return with_authentication(config, settings, source, protocol) if protocol else config


def with_authentication(config: Json, settings: Settings, source: str, version: str) -> Json:
    """Also ask for the token in `Authorization`, the only header that the specification names."""
    # An agent that signs its pushes needs that header for its JWT.
    if "token" not in config or settings.source(source).jwt:
        return config
    scheme = {"scheme": "Bearer"} if version == "1.0" else {"schemes": ["Bearer"]}
    return config | {"authentication": {**scheme, "credentials": config["token"]}}


class PushWatch:
    """Notes in the ledger that an agent's pushes arrive, so that any process polls it less."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs()
        self._following = ledger.following
        self._recheck_at: dict[str, float] = {}

    def on_push(self, source: str, receipt: Receipt) -> None:
        if (now := time.monotonic()) < self._recheck_at.get(source, 0) or receipt.reason:
            return
        self._recheck_at[source] = now + _RECHECK_AFTER
        if (configured := self.settings.sources.get(source)) and configured.agent:
            self.jobs.start(self._note(source))

    async def _note(self, source: str) -> None:
        if not await self._following.pushes_arrive(source):
            await self._following.note_pushes(source, arrive=True)
