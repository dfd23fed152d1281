"""The push config that a caller gives to an agent by itself."""

from receiver.errors import SetupError
from receiver.ledger.ledger import Ledger
from receiver.protocol.digest import digest
from receiver.settings import Settings, source_tokens


async def push_config(
    settings: Settings, ledger: Ledger, *, source: str, one_task: bool, ref: str | None
) -> dict[str, str]:
    expected_only = settings.source(source).expected_only
    url = settings.push_url(source)
    if not isinstance(ref, str | None):
        raise SetupError(f"ref must be text, not {type(ref).__name__}")
    if one_task:
        token = await ledger.tokens.issue(source, ref=ref)
        return {"id": digest("push config", token), "url": url, "token": token}
    if ref is not None:
        raise SetupError("a ref belongs to one task, so it needs a one-task token")
    if expected_only:
        raise SetupError(f"the source {source} has expected_only: ask for a one-task token")
    config = {"id": digest("push config", url), "url": url}
    shared = source_tokens(settings, source)
    return config | {"token": shared[0]} if shared else config
