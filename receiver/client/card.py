"""Where to look for an agent's card, and what a card says about calling the agent."""

from collections.abc import Iterator
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from receiver.client.model import Binding, Profile, Route, Version
from receiver.errors import InvalidPayload
from receiver.settings import Source

_WELL_KNOWN = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_BINDINGS: dict[str, Binding] = {
    "JSONRPC": "JSONRPC",
    "JSON-RPC": "JSONRPC",
    "HTTP+JSON": "HTTP+JSON",
    "REST": "HTTP+JSON",
}
_MAX_INTERFACES = 4  # each may cost a few calls while the right one is sought
_MAX_NAME = 200
STREAMING_PATH = "/message:stream"

_Url = Annotated[str, Meta(max_length=2000)]


class NoUsableInterface(InvalidPayload):
    """A card is valid, but offers only bindings that the receiver does not speak."""


class _Interface(Struct, rename="camel"):
    url: _Url
    protocol_binding: str | None = None
    transport: str | None = None  # A2A 0.3's name for the binding
    protocol_version: str | None = None
    tenant: str | None = None

    @property
    def binding(self) -> str:
        return (self.protocol_binding or self.transport or "JSONRPC").upper()

    @property
    def version(self) -> Version:
        return "0.3" if (self.protocol_version or "1").startswith("0") else "1.0"


class _Capabilities(Struct, rename="camel"):
    streaming: bool | None = None
    push_notifications: bool | None = None


class Card(Struct, rename="camel"):
    """The fields of a card that calls depend on, in A2A 1.0's spelling and in 0.3's."""

    name: str | None = None
    capabilities: _Capabilities | None = None
    supported_interfaces: list[_Interface] | None = None
    url: _Url | None = None
    preferred_transport: str | None = None
    protocol_version: str | None = None
    additional_interfaces: list[_Interface] | None = None

    @property
    def interfaces(self) -> list[_Interface]:
        """Best first."""
        first = [_Interface(self.url, self.preferred_transport)] if self.url else []
        older = [
            replace(each, protocol_version=self.protocol_version or "0.3")
            for each in [*first, *(self.additional_interfaces or ())]
        ]
        # Servers disagree on how 0.3 spells HTTP+JSON, so JSON-RPC goes first there.
        older.sort(key=lambda each: each.binding != "JSONRPC")
        return [*(self.supported_interfaces or ()), *older]


def read_card(document: Any) -> Card:
    """Raises `InvalidPayload` with the field that is wrong."""
    try:
        card = msgspec.convert(document, Card)
        for interface in card.interfaces:
            if interface.binding in _BINDINGS:
                origin(httpx.URL(interface.url))
    except (ValueError, httpx.InvalidURL) as error:
        raise InvalidPayload(str(error)) from None
    if not card.interfaces:
        raise InvalidPayload("it has neither supportedInterfaces nor url")
    return card


def public_part(url: str) -> httpx.URL:
    """A URL without the parts that may hold a credential."""
    return httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None)


def origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def is_card_url(agent: httpx.URL) -> bool:
    return agent.path.endswith(".json") or "/.well-known/" in agent.path


def card_urls(agent: httpx.URL) -> list[httpx.URL]:
    """Where the card of `agent` may be, most likely first."""
    if is_card_url(agent):
        return [agent]
    below = [httpx.URL(str(agent).rstrip("/") + path) for path in _WELL_KNOWN]
    return list(dict.fromkeys([*below, *map(agent.join, _WELL_KNOWN), agent]))


def describes(card: Card, found_at: httpx.URL, agent: httpx.URL) -> bool:
    """Whether a card is this agent's. The one at the root of a host may be a neighbour's."""
    if found_at == agent or str(found_at).startswith(str(agent).rstrip("/") + "/"):
        return True
    usable = (each for each in card.interfaces if each.binding in _BINDINGS)
    return any(_same_path(found_at.join(each.url), agent) for each in usable)


def profile_from_card(card: Card, found_at: httpx.URL, source: Source) -> Profile:
    agent = public_part(source.agent or "")
    usable = [each for each in card.interfaces if each.binding in _BINDINGS]
    if not usable:
        offered = ", ".join(sorted({each.binding[:20] for each in card.interfaces})[:5])
        raise NoUsableInterface(
            f"offers only {offered!r}. The receiver speaks JSON-RPC and HTTP+JSON, and not gRPC"
        )
    # Whoever has set `agent` to an endpoint or has set `agent_protocol` means that interface.
    is_endpoint = agent.path != "/" and found_at != agent
    usable.sort(
        key=lambda each: (
            is_endpoint and not _same_path(found_at.join(each.url), agent),
            source.agent_protocol not in (None, each.version),
            each.version != "1.0",
        )
    )
    named = [
        Route(
            url=str(_without_query_of(source, url)),
            binding=_BINDINGS[each.binding],
            version=each.version,
            tenant=each.tenant or None,
        )
        for each in usable[:_MAX_INTERFACES]
        for url in _allowed_urls(found_at.join(each.url), agent, found_at, source)
    ]
    if found_at != agent:
        named.append(Route(url=str(agent), binding="JSONRPC", version=named[0].version))
    capabilities = card.capabilities or _Capabilities()
    return Profile(
        routes=_with_fallbacks(named, source, may_stream=bool(capabilities.streaming)),
        card_url=str(found_at),
        name=card.name and card.name[:_MAX_NAME],
        offers_push=bool(capabilities.push_notifications),
        offers_streams=bool(capabilities.streaming),
    )


def profile_without_card(source: Source) -> Profile:
    """`agent` is taken for a JSON-RPC endpoint."""
    route = Route(url=str(public_part(source.agent or "")), binding="JSONRPC", version="1.0")
    return Profile(routes=_with_fallbacks([route], source, may_stream=True))


def _allowed_urls(
    named: httpx.URL, agent: httpx.URL, found_at: httpx.URL, source: Source
) -> Iterator[httpx.URL]:
    """What to call for a URL in a card. It is never on an origin that the settings do not name."""
    allowed = {origin(agent), *(origin(httpx.URL(each)) for each in source.agent_origins)}
    if origin(named) in allowed:
        yield named.copy_with(userinfo=b"", fragment=None)
        return
    # Behind a proxy, a card names the address at which the proxy reaches the agent.
    if found_at != agent and not named.path.endswith(STREAMING_PATH):
        yield agent
    for path in _WELL_KNOWN:
        if agent.path.endswith(path):
            yield httpx.URL(str(agent).removesuffix(path))
    yield agent.copy_with(raw_path=named.raw_path if named.raw_path.startswith(b"/") else b"/")


def _without_query_of(source: Source, url: httpx.URL) -> httpx.URL:
    """A card may repeat the query of `agent`, which can hold a credential. Calls add it anyway."""
    for name, value in httpx.URL(source.agent or "").params.multi_items():
        if value in url.params.get_list(name):
            url = url.copy_remove_param(name)
    return url


def _with_fallbacks(named: list[Route], source: Source, *, may_stream: bool) -> tuple[Route, ...]:
    """Cards can be wrong, so add the other version, and then sends that stream."""
    routes = [
        replace(route, version=version)
        for route in named
        for version in (route.version, "1.0", "0.3")
        if source.agent_protocol in (None, version)
    ]
    routes = [replace(r, streams_sends=r.url.endswith(STREAMING_PATH)) for r in routes]
    if may_stream:
        routes += [replace(route, streams_sends=True) for route in routes]
    return tuple(dict.fromkeys(routes))


def _same_path(one: httpx.URL, other: httpx.URL) -> bool:
    return one.path.rstrip("/") == other.path.rstrip("/")
