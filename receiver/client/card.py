"""An agent's card: where it may be, and what it says."""

import math
import re
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from receiver.client.model import IDEMPOTENT_SEND, Binding, Need, Version
from receiver.errors import InvalidPayload
from receiver.protocol.model import object_or_empty

_WELL_KNOWN = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_BY_BINDING = ("/v1/card", "/extendedAgentCard")  # where HTTP+JSON has it, in 0.3 and in 1.0
_BINDINGS: dict[str, Binding] = {
    "JSONRPC": "JSONRPC",
    "JSON-RPC": "JSONRPC",
    "HTTP+JSON": "HTTP+JSON",
    "REST": "HTTP+JSON",
}
_MAX_NAME, _MAX_ITEMS = 200, 20  # of what is kept from a card

_Url = Annotated[str, Meta(max_length=2000)]


class Interface(Struct, rename="camel"):
    url: _Url
    protocol_binding: str | None = None
    transport: str | None = None  # A2A 0.3's name for the binding
    protocol_version: str | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        if re.match(r"[\w.-]+:\d+(/|$)", self.url):  # such as "localhost:9999/a2a"
            self.url = "//" + self.url

    @property
    def named_binding(self) -> str:
        return (self.protocol_binding or self.transport or "JSONRPC").upper()

    @property
    def binding(self) -> Binding | None:
        """None for one that the receiver does not speak."""
        return _BINDINGS.get(self.named_binding)

    @property
    def version(self) -> Version:
        return "0.3" if (self.protocol_version or "1").lstrip("v").startswith("0") else "1.0"


class _Capabilities(Struct, frozen=True, rename="camel"):
    streaming: bool | None = None
    push_notifications: bool | None = None
    extensions: Any = None


class Card(Struct, rename="camel"):
    """The fields of a card that calls depend on, in A2A 1.0's spelling and in 0.3's.

    Those of type Any are read leniently, since a mistake in them need not stop a call.
    """

    name: str | None = None
    capabilities: _Capabilities | None = None
    supported_interfaces: list[Interface] | None = None
    url: _Url | None = None
    preferred_transport: str | None = None
    protocol_version: str | None = None
    additional_interfaces: list[Interface] | None = None
    security_schemes: Any = None
    security_requirements: Any = None
    security: Any = None

    @property
    def interfaces(self) -> list[Interface]:
        """Best first."""
        first = [Interface(self.url, self.preferred_transport)] if self.url else []
        older = [
            replace(each, protocol_version=self.protocol_version or "0.3")
            for each in [*first, *(self.additional_interfaces or ())]
        ]
        # Servers disagree on how 0.3 spells HTTP+JSON, so JSON-RPC goes first there.
        older.sort(key=lambda each: each.binding != "JSONRPC")
        return [*(self.supported_interfaces or ()), *older]

    def facts(self) -> dict[str, Any]:
        """The fields of a `Profile` that a card gives."""
        offers = self.capabilities or _Capabilities()
        extensions = {str(each.get("uri")): each for each in _objects(offers.extensions)}
        required = [uri[:2000] for uri, each in extensions.items() if each.get("required") is True]
        keep = object_or_empty(extensions.get(IDEMPOTENT_SEND, {}).get("params")).get("keep")
        is_period = isinstance(keep, int | float) and keep is not True and 0 < keep < math.inf
        return {
            "name": self.name and self.name[:_MAX_NAME],
            "offers_push": bool(offers.push_notifications),
            "offers_streams": bool(offers.streaming),
            "keeps_keys_for": float(min(keep or 0, 2**53)) if is_period else None,
            "required_extensions": tuple(required[:_MAX_ITEMS]),
            "security": tuple(
                tuple(
                    map(self._need, list(object_or_empty(each.get("schemes", each)))[:_MAX_ITEMS])
                )
                for each in _objects(self.security_requirements or self.security)[:_MAX_ITEMS]
            ),
        }

    def _need(self, name: str) -> Need:
        scheme = object_or_empty(object_or_empty(self.security_schemes).get(name))
        kind = scheme.get("type")
        if kind is None and scheme:  # 1.0 wraps a scheme in a field that is named for its type
            kind, scheme = next((kind, object_or_empty(inner)) for kind, inner in scheme.items())
        kind, name = str(kind).lower(), name[:_MAX_NAME]
        if kind.startswith("apikey"):
            place = str(scheme.get("in") or scheme.get("location") or "header").lower()
            return Need(name, place[:_MAX_NAME], str(scheme.get("name"))[:_MAX_NAME])
        if "tls" in kind:
            return Need(name, "certificate", "")
        prefix = scheme.get("scheme") or ("Bearer" if kind.startswith(("oauth", "openid")) else "")
        return Need(name, "header", "Authorization", str(prefix)[:_MAX_NAME])


def read_card(document: Any) -> Card:
    """Raises `InvalidPayload` with the field that is wrong."""
    try:
        card = msgspec.convert(document, Card)
        for interface in card.interfaces:
            if interface.binding:
                httpx.URL(interface.url).host  # noqa: B018 (it decodes the name, which may fail)
    except (ValueError, httpx.InvalidURL) as error:
        raise InvalidPayload(str(error)) from None
    if not card.interfaces:
        raise InvalidPayload("it has neither supportedInterfaces nor url")
    return card


def is_card_url(url: httpx.URL) -> bool:
    return url.path.endswith((".json", *_BY_BINDING)) or "/.well-known/" in url.path


def card_urls(agent: httpx.URL) -> list[httpx.URL]:
    """Where the card of `agent` may be, most likely first."""
    if is_card_url(agent):
        return [agent]
    base = str(agent).rstrip("/")
    urls = [
        *(httpx.URL(base + path) for path in _WELL_KNOWN),
        *map(agent.join, _WELL_KNOWN),
        agent,
        *(httpx.URL(base + path) for path in _BY_BINDING),
        *(httpx.URL(base).join(path[1:]) for path in _WELL_KNOWN),  # beside an endpoint
    ]
    return list(dict.fromkeys(urls))


def base_of(card_url: httpx.URL) -> str | None:
    """The URL below which a card lies, without a last slash."""
    for path in (*_WELL_KNOWN, *_BY_BINDING):
        if str(card_url).endswith(path):
            return str(card_url).removesuffix(path)
    return None


def describes(card: Card, found_at: httpx.URL, agent: httpx.URL) -> bool:
    """Whether a card is this agent's. One that lies above `agent` may be a neighbour's."""
    if found_at == agent or base_of(found_at) == str(agent).rstrip("/"):
        return True
    prefix = httpx.URL(base_of(found_at) or "").path.rstrip("/")
    paths = (found_at.join(each.url).path.rstrip("/") for each in card.interfaces if each.binding)
    return any(agent.path.rstrip("/") in (path, prefix + path) for path in paths)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
