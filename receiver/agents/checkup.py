"""Trying an agent without starting anything, for `receiver agents`."""

import uuid

from msgspec import Struct

from receiver.agents.agent import Agent
from receiver.client.errors import TASK_NOT_FOUND, Refusal
from receiver.client.model import Call, Profile, update_mode
from receiver.errors import AgentError
from receiver.protocol.digest import digest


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


async def check(agent: Agent) -> Checkup:
    """Read the card anew, and ask for a task that does not exist."""
    profile, error = None, None
    try:
        profile = await agent.client.profile(fresh=True)
        await _ask_for_unknown_task(agent, profile)
    except AgentError as failure:
        error = str(failure)
    await agent.health.note(error)
    if profile is None:
        return Checkup(source=agent.source, reachable=False, error=error)
    profile = agent.client.known or profile  # the call may have corrected the card
    return Checkup(
        source=agent.source,
        reachable=error is None,
        name=profile.name,
        card=profile.card_url,
        url=profile.route.url,
        binding=profile.route.binding,
        version=profile.route.version,
        tenant=profile.route.tenant,
        updates=update_mode(profile, agent.settings, agent.source),
        notes=_notes(agent, profile),
        error=error,
    )


async def _ask_for_unknown_task(agent: Agent, profile: Profile) -> None:
    unknown = str(uuid.uuid4())
    try:
        async with agent.client.open(Call(verb="get", task_id=unknown, context_id=unknown)):
            pass
    except Refusal as refusal:
        # An agent that only streams need not keep its tasks, so any answer of its own will do.
        is_acceptable = profile.route.streams_sends and refusal.status not in (
            401,
            403,
            502,
            503,
            504,
        )
        if refusal.code != TASK_NOT_FOUND and not is_acceptable:
            raise


def _notes(agent: Agent, profile: Profile) -> list[str]:
    settings, source = agent.settings, agent.source
    mode = update_mode(profile, settings, source)
    is_auto = settings.source(source).updates == "auto"
    notes = []
    if profile.card_url is None:
        notes.append(f"Its {profile.card_problem}." if profile.card_problem else "It has no card.")
    if profile.route.streams_sends:
        notes.append("It takes only streaming sends, so a send lasts until the task ends.")
    elif mode == "push":
        notes.append(f"It is told to push to {settings.push_url(source)}.")
    elif is_auto and profile.refused_push_url == digest(settings.push_url(source)):
        notes.append(f"It has refused to push to {settings.push_url(source)}.")
    elif is_auto and profile.offers_push:
        notes.append("It offers push, but could not reach this machine. Set public_url for that.")
    if is_auto and mode == "poll" and profile.offers_streams and profile.route.version == "0.3":
        notes.append(
            "It offers streams, but a subscriber makes the Python SDK 0.3 store chunks twice. "
            'Set updates = "stream" if it is built on another SDK, or never appends to an artifact.'
        )
    return notes
