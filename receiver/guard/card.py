"""What the guard changes in the agent's card."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from receiver.client.model import IDEMPOTENT_SEND
from receiver.protocol.model import Json

METHODS = ("GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard")
PATHS = ("agent-card.json", "/agent.json", "/extendedAgentCard", "/v1/card")

_DESCRIPTION = (
    "A send over JSON-RPC or HTTP+JSON is recognised by its caller and its Idempotency-Key header, "
    "or else its messageId, for `keep` seconds. A repeat gets the same task and starts no work. "
    "It gets 409 while the first try has no task, and 422 if its content differs. A send that was "
    "refused, or that ended in an internal error and left no task, is tried anew: so work that "
    "failed halfway may be started again."
)


def guarded(card: Any, keep: float, public_url: Callable[[str], str]) -> Json | None:
    """The card with the extension and with public URLs. None if there is nothing to change."""
    with suppress(AttributeError, TypeError):  # what has not the form of a card is left as it is
        changed = _moved(card, public_url)
        for name in ("supportedInterfaces", "additionalInterfaces"):
            if card.get(name):
                changed[name] = [_moved(each, public_url) for each in card[name]]
        capabilities = card.get("capabilities") or {}
        extensions = capabilities.get("extensions") or []
        if not any(each.get("uri") == IDEMPOTENT_SEND for each in extensions):
            params = {"keep": int(keep) if keep.is_integer() else keep}
            extension = {"uri": IDEMPOTENT_SEND, "description": _DESCRIPTION, "params": params}
            changed["capabilities"] = capabilities | {"extensions": [*extensions, extension]}
        if changed != card and card.keys() & {"url", "supportedInterfaces"}:
            changed.pop("signatures", None)  # they no longer fit
            return changed
    return None


def _moved(interface: Json, public_url: Callable[[str], str]) -> Json:
    names = ("protocolBinding", "transport", "preferredTransport")
    is_grpc = any(str(interface.get(name)).upper() == "GRPC" for name in names)
    url = interface.get("url")
    return interface | ({"url": public_url(url)} if url and not is_grpc else {})
