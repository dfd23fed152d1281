"""What the guard changes in the agent's card."""

from collections.abc import Callable
from typing import Any

from receiver.client.model import IDEMPOTENT_SEND
from receiver.protocol.model import Json

CARD_METHODS = ("GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard")
CARD_PATHS = ("agent-card.json", "/agent.json", "/extendedAgentCard", "/v1/card")

_DESCRIPTION = (
    "A send over JSON-RPC or HTTP+JSON is recognised by its caller and its Idempotency-Key header, "
    "or else its messageId, for `keep` seconds. A repeat gets the same task and starts no work. "
    "It gets 409 while the first try has no task, and 422 if its content differs. A send that was "
    "refused, or that ended in an internal error and left no task, is tried anew: so work that "
    "failed halfway may be started again."
)


def guarded(card: Any, keep: float, public_url: Callable[[str], str]) -> Json | None:
    """The card with the extension and with public URLs. None if there is nothing to change."""
    if not isinstance(card, dict) or not card.keys() & {"url", "supportedInterfaces"}:
        return None
    changed: Json = _moved(card, public_url)
    for name in ("supportedInterfaces", "additionalInterfaces"):
        if isinstance(card.get(name), list):
            changed[name] = [_moved(each, public_url) for each in card[name]]
    capabilities = card.get("capabilities") or {}
    extensions = capabilities.get("extensions") or [] if isinstance(capabilities, dict) else None
    if not isinstance(extensions, list):
        return None
    if not any(
        isinstance(each, dict) and each.get("uri") == IDEMPOTENT_SEND for each in extensions
    ):
        params = {"keep": int(keep) if keep.is_integer() else keep}
        extension = {"uri": IDEMPOTENT_SEND, "description": _DESCRIPTION, "params": params}
        changed["capabilities"] = capabilities | {"extensions": [*extensions, extension]}
    if changed == card:
        return None
    changed.pop("signatures", None)  # they no longer fit
    return changed


def _moved(interface: Any, public_url: Callable[[str], str]) -> Any:
    if not isinstance(interface, dict):
        return interface
    names = ("protocolBinding", "transport", "preferredTransport")
    is_grpc = any(str(interface.get(name)).upper() == "GRPC" for name in names)
    url = interface.get("url")
    return interface | ({"url": public_url(url)} if isinstance(url, str) and not is_grpc else {})
