"""Push configs: where an agent posts a task's updates, and with which token."""

from typing import Any

from receiver.agents.labels import task_labels
from receiver.errors import InvalidPayload, SetupError
from receiver.ledger.ledger import Ledger
from receiver.protocol.digest import digest
from receiver.protocol.model import Json
from receiver.settings import Settings, source_tokens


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
        labels = task_labels(ref=ref, topic=topic, deadline=deadline, now=ledger.clock.now())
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
    return with_authentication(config, settings, source, protocol) if protocol else config


def with_authentication(config: Json, settings: Settings, source: str, version: str) -> Json:
    """Also ask for the token in `Authorization`, the only header that the specification names."""
    # An agent that signs its pushes needs that header for its JWT.
    if "token" not in config or settings.source(source).jwt:
        return config
    scheme = {"scheme": "Bearer"} if version == "1.0" else {"schemes": ["Bearer"]}
    return config | {"authentication": {**scheme, "credentials": config["token"]}}
