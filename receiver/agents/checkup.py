"""Trying an agent without starting anything, for `receiver agents`."""

import uuid
from collections.abc import Iterator, Mapping
from urllib.parse import parse_qs, urlsplit

from msgspec import Struct

from receiver.client.client import Client
from receiver.client.errors import (
    TASK_NOT_FOUND,
    CannotFetch,
    Refusal,
    is_from_agent,
    is_temporary,
)
from receiver.client.model import Call, Need, Profile, update_mode
from receiver.errors import AgentError
from receiver.protocol.digest import digest
from receiver.settings import Settings, Source


class Checkup(Struct, frozen=True, kw_only=True):
    """How a source's agent is reached. None stands for "could not be found out"."""

    source: str
    reachable: bool
    name: str | None = None
    card: str | None = None  # its URL
    url: str | None = None
    binding: str | None = None
    version: str | None = None
    tenant: str | None = None
    updates: str | None = None  # "push", "stream" or "poll"
    notes: list[str] = []
    error: str | None = None


async def check(
    client: Client, settings: Settings, source: str, account: str | None = None
) -> Checkup:
    """Read the card anew, hold it against the settings, and ask for a task that does not exist."""
    profile, problems = None, list[str]()
    try:
        profile = await client.profile(account, fresh=True)
        problems += _unmet(profile, settings.source(source), await client.headers(account))
        await _ask_for_unknown_task(client, profile, account)
    except AgentError as failure:
        problems.append(str(failure))
    error = ". ".join(problems) or None
    if profile is None:
        return Checkup(source=source, reachable=False, error=error)
    profile = client.known or profile  # the call may have corrected the card
    return Checkup(
        source=source,
        reachable=error is None,
        name=profile.name,
        card=profile.card_url,
        url=profile.route.url,
        binding=profile.route.binding,
        version=profile.route.version,
        tenant=profile.route.tenant,
        updates=update_mode(profile, settings, source),
        notes=list(_notes(profile, settings, source)),
        error=error,
    )


async def _ask_for_unknown_task(client: Client, profile: Profile, account: str | None) -> None:
    unknown = str(uuid.uuid4())
    try:
        async with client.open(
            Call(verb="get", account=account, task_id=unknown, context_id=unknown)
        ):
            pass
    except Refusal as refusal:
        is_known = profile.card_url or profile.route_works or profile.fetch_route
        is_acceptable = (
            refusal.code == TASK_NOT_FOUND
            # Over HTTP+JSON, a 404 need not say that it is about the task.
            or (refusal.status == 404 and profile.route.binding == "HTTP+JSON" and is_known)
            # An agent that takes only sends, or only streams, need not keep its tasks.
            or (isinstance(refusal, CannotFetch) and _takes_sends(profile, refusal))
            or (profile.route.streams_sends and is_from_agent(refusal))
        )
        if is_temporary(refusal) or not is_acceptable:
            raise


def _takes_sends(profile: Profile, refusal: Refusal) -> bool:
    """Any JSON-RPC server refuses an unknown method, so that counts only beside a card."""
    return profile.route_works or bool(profile.card_url and refusal.code)


def _unmet(profile: Profile, source: Source, headers: Mapping[str, str]) -> Iterator[str]:
    """What the card requires of every call, and the settings do not give."""
    by_hand = f"{headers.get('a2a-extensions', '')},{headers.get('x-a2a-extensions', '')}"
    asked = {*source.agent_extensions, *map(str.strip, by_hand.split(","))}
    for uri in profile.required_extensions:
        if uri not in asked:
            yield f"Its card requires the extension {uri!r}. Add that to agent_extensions"
    missing = [
        [_describe(need) for need in needs if not _is_met(need, source, headers)]
        for needs in profile.security
    ]
    if missing and all(missing):
        yield f"Its card requires {', or '.join(' and '.join(each) for each in missing)}"


def _is_met(need: Need, source: Source, headers: Mapping[str, str]) -> bool:
    if need.place == "certificate":
        return source.agent_cert is not None
    if need.place == "query":
        return need.name in parse_qs(urlsplit(source.agent or "").query)
    if need.place == "cookie":
        return f"{need.name}=" in headers.get("cookie", "")
    value = headers.get(need.name.lower())
    return value is not None and value.lower().startswith(need.prefix.lower())


def _describe(need: Need) -> str:
    what = {
        "certificate": "a client certificate, in agent_cert",
        "query": f"{need.name!r} in the query of `agent`",
        "cookie": f"the cookie {need.name!r}, in agent_headers",
    }
    header = f"{need.name}: {need.prefix} ..." if need.prefix else need.name
    other = f"the header {header!r}, from agent_headers, agent_oauth or agent_credentials"
    return f"the security scheme {need.scheme!r} ({what.get(need.place, other)})"


def _notes(profile: Profile, settings: Settings, source: str) -> Iterator[str]:
    mode = update_mode(profile, settings, source)
    is_auto = settings.source(source).updates == "auto"
    if profile.card_problem or not profile.card_url:
        yield f"Its {profile.card_problem}." if profile.card_problem else "It has no card."
    if profile.route.streams_sends:
        yield "It takes only streaming sends, so a send lasts until the task ends."
    elif mode == "push":
        yield f"It is told to push to {settings.push_url(source)}."
    elif is_auto and profile.refused_push_url == digest(settings.push_url(source)):
        yield f"It has refused to push to {settings.push_url(source)}."
    elif is_auto and profile.offers_push:
        yield "It offers push, but could not reach this machine. Set public_url for that."
    if mode == "poll" and not profile.fetches:
        yield "Its tasks cannot be fetched, so a send lasts until the task ends."
    if profile.keeps_keys_for:
        yield f"It recognises a repeated send for {profile.keeps_keys_for / 3600:g} h."
    if is_auto and mode == "poll" and profile.offers_streams and profile.route.version == "0.3":
        yield (
            "It offers streams, but a subscriber makes the Python SDK 0.3 store chunks twice. "
            'Set updates = "stream" if it is built on another SDK, or never appends to an artifact.'
        )
