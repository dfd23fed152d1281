"""The routes to an agent in the order in which they are tried, and which remain after a refusal."""

from collections.abc import Iterator

import httpx
from msgspec.structs import replace

from receiver.client import errors
from receiver.client.card import Card, base_of, is_card_url
from receiver.client.errors import Refusal
from receiver.client.model import STREAMING_PATH, Binding, Call, Profile, Route, Version
from receiver.settings import Source

_MAX_INTERFACES, _MAX_ROUTES = 4, 24  # each route may cost a call while the right one is sought
_SEND_PATH = "/message:send"
_BINDINGS: tuple[Binding, ...] = ("JSONRPC", "HTTP+JSON")
_VERSIONS: tuple[Version, ...] = ("1.0", "0.3")


def public_part(url: str | httpx.URL) -> httpx.URL:
    """A URL without the parts that may hold a credential."""
    return httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None)


def origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def is_allowed(url: httpx.URL, source: Source) -> bool:
    """Calls and credentials go only to the origins that the settings name."""
    return origin(url) in (
        origin(httpx.URL(each)) for each in (source.agent or "", *source.agent_origins)
    )


def routes_without_card(source: Source) -> tuple[Route, ...]:
    route = Route(url=str(public_part(source.agent or "")), binding="JSONRPC", version="1.0")
    return _with_fallbacks([route], source, may_stream=True)


def routes_from_card(card: Card, found_at: httpx.URL, source: Source) -> tuple[Route, ...]:
    """What the card names, and then what it may have meant. It must have a usable interface."""
    agent = public_part(source.agent or "")
    named = [
        (found_at.join(each.url), each.binding, each) for each in card.interfaces if each.binding
    ]
    # Whoever has set `agent` to an endpoint or has set `agent_protocol` means that interface.
    is_endpoint = agent.path != "/" and found_at != agent
    named.sort(
        key=lambda each: (
            is_endpoint and each[0].path.rstrip("/") != agent.path.rstrip("/"),
            source.agent_protocol not in (None, each[2].version),
            each[2].version != "1.0",
        )
    )
    stated, guessed = [], []
    for url, binding, interface in named[:_MAX_INTERFACES]:
        route = Route(
            url="", binding=binding, version=interface.version, tenant=interface.tenant or None
        )
        if is_allowed(url, source) and not is_card_url(url):
            stated.append(replace(route, url=_without_credentials(url, source)))
        guessed += [
            replace(route, url=_without_credentials(guess, source))
            for guess in _guesses(url, agent, found_at)
            if is_allowed(guess, source)
        ]
    may_stream = bool(card.capabilities and card.capabilities.streaming)
    return _with_fallbacks(stated + guessed, source, may_stream=may_stream)


def _guesses(named: httpx.URL, agent: httpx.URL, found_at: httpx.URL) -> Iterator[httpx.URL]:
    """Where the endpoint may be if it is not at `named`.

    Behind a proxy, a card names the address at which the proxy reaches the agent. So the origin
    may be wrong, and the path may lack the prefix below which the card was found.
    """
    base = base_of(found_at)
    path = "/" if is_card_url(named) else "/" + named.raw_path.decode().lstrip("/")
    if not path.endswith(STREAMING_PATH):
        if found_at != agent and not is_card_url(agent):
            yield agent
        if base:
            yield httpx.URL(base)
    if base and not path.startswith(httpx.URL(base).path.rstrip("/") + "/"):
        yield httpx.URL(base + path)
        # The proxy may also have replaced a prefix of the agent's own.
        yield httpx.URL(f"{base}/{path.rstrip('/').rpartition('/')[2]}")
    # The root of a host whose agents lie below prefixes is somebody else's.
    if path != "/" or not base or httpx.URL(base).path == "/":
        yield agent.copy_with(raw_path=path.encode())


def _without_credentials(url: httpx.URL, source: Source) -> str:
    """A card may repeat the query of `agent`, which can hold a credential. Calls add it anyway."""
    for name, value in httpx.URL(source.agent or "").params.multi_items():
        if value in url.params.get_list(name):
            url = url.copy_remove_param(name)
    url = url.copy_with(userinfo=b"", fragment=None)
    return str(url if url.query or url.path != "/" else url.copy_with(path="/"))


def _with_fallbacks(named: list[Route], source: Source, *, may_stream: bool) -> tuple[Route, ...]:
    """A card may also be wrong about the version, the last slash and the binding."""
    first, bare = named[0], named[0].url.rstrip("/")
    guesses = []
    if "?" not in bare and not bare.endswith(STREAMING_PATH):
        if first.binding == "JSONRPC" and httpx.URL(bare).path != "/":
            guesses.append(replace(first, url=bare + "/" if bare == first.url else bare))
        guesses += [replace(first, binding=binding) for binding in _BINDINGS]
    plain = [
        replace(route, version=version, streams_sends=route.url.endswith(STREAMING_PATH))
        for route in map(_at_base, named + guesses)
        for version in (route.version, *_VERSIONS)
        if source.agent_protocol in (None, version)
    ]
    plain += [_in_other_version(route) for route in plain if source.agent_protocol is None]
    if (plain[0].binding, plain[0].version) == ("HTTP+JSON", "0.3") and bare.endswith("/v1"):
        plain.insert(1, replace(plain[0], url=bare.removesuffix("/v1")))  # calls add it anyway
    plain = list(dict.fromkeys(plain))[:_MAX_ROUTES]
    streaming = [replace(route, streams_sends=True) for route in plain if may_stream]
    return tuple(dict.fromkeys(plain + streaming))


def _at_base(route: Route) -> Route:
    """HTTP+JSON needs the URL below which its calls lie, and may be given that of a send."""
    if route.binding == "JSONRPC" or not route.url.endswith(_SEND_PATH):
        return route
    base = route.url.removesuffix(_SEND_PATH)
    return replace(route, url=base.removesuffix("/v1") if route.version == "0.3" else base)


def _in_other_version(route: Route) -> Route:
    """At the same paths where that is possible. In 0.3, those of HTTP+JSON begin with /v1."""
    url = route.url
    if route.binding == "HTTP+JSON" and "?" not in url:
        url = url.rstrip("/") + "/v1" if route.version == "0.3" else url.removesuffix("/v1")
    return replace(route, url=url, version="0.3" if route.version == "1.0" else "1.0")


def routes_for(call: Call, profile: Profile) -> list[Route]:
    if call.verb == "send":
        return list(profile.routes)
    first = profile.route
    plain = (
        replace(route, streams_sends=False)
        for route in profile.routes
        if not profile.route_works or (route.url, route.binding) == (first.url, first.binding)
    )
    routes = list(dict.fromkeys(filter(None, [profile.fetch_route, *plain])))
    # Listing and subscribing are optional, so their absence says nothing about the route.
    return routes[:1] if call.verb in ("list", "subscribe") or not profile.fetches else routes


def routes_after(
    refusal: Refusal, call: Call, route: Route, untried: list[Route], *, has_worked: bool
) -> list[Route]:
    """What is left to try after `route` has refused a call. Nothing, if it may have acted."""
    if refusal.lost or (call.push_config and refusal.is_about_push):
        return []
    if refusal.is_wrong_route:
        if refusal.code is not None or refusal.status == 501:
            return untried
        if 300 <= refusal.status < 400:
            # The other spelling of the URL is where a 301 or 302 points, and that is not followed.
            ending = "/" if refusal.status < 307 else ""
            return [r for r in untried if r.url.rstrip(ending) != route.url.rstrip(ending)]
        if route.binding == "HTTP+JSON":
            # There, 404 is also the answer for a task that the agent does not know.
            return [] if has_worked and call.task_id else untried
        return [r for r in untried if r != replace(route, streams_sends=True)]
    # An agent may act on a reply although it refuses it, so a reply is not repeated on a guess.
    if has_worked or "taskId" in (call.message or {}) or not refusal.is_invalid_call:
        return []
    # It is the form of the call or its content. One more try tells which.
    wants_stream = refusal.code == errors.UNSUPPORTED or "stream" in refusal.words.lower()
    other = _in_other_version(route)
    choices = [replace(route, streams_sends=True), other] if wants_stream else [other]
    return [each for each in choices if each in untried][:1]
