"""Finding out how to call one source's agent, and remembering it."""

import time
from functools import partial
from typing import Any, Protocol

import httpx
import msgspec
from msgspec.structs import replace

from receiver.client import card, routes
from receiver.client.bindings import Request
from receiver.client.connection import Connection, Credential, within
from receiver.client.credentials import Credentials
from receiver.client.errors import AgentUnreachable
from receiver.client.model import Profile
from receiver.errors import AgentError, InvalidPayload
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.settings import Settings
from receiver.util import tracing
from receiver.util.clock import Clock
from receiver.util.masking import masked
from receiver.util.shared_calls import SharedCalls

# Seconds until the stored profile is loaded again, and until an unreadable card is tried again.
RECHECK_AFTER = 30.0
_FORMAT = 2  # of a stored profile. One in another format is found anew.


class Memory(Protocol):
    """Where a profile is kept between processes. Its methods do not raise."""

    async def load(self) -> str | None: ...

    async def save(self, profile: Profile, encoded: str) -> None: ...


class Discovery:
    def __init__(
        self,
        settings: Settings,
        source: str,
        clock: Clock,
        memory: Memory,
        connection: Connection,
        credentials: Credentials,
    ) -> None:
        self._settings = settings
        self._name = source
        self._source = given = settings.source(source)
        self._clock = clock
        self._memory = memory
        self._connection = connection
        self._credentials = credentials
        self._who = f"the agent of source {source!r}"
        self._agent_url = routes.public_part(given.agent or "")
        self._basis = digest(_FORMAT, given.agent, given.agent_protocol, given.agent_origins)
        self._reload_at = 0.0
        self._denied: set[str | None] = set()  # accounts that were not shown the card
        self._finding: SharedCalls[Profile] = SharedCalls()
        self.known: Profile | None = None

    async def aclose(self) -> None:
        await self._finding.aclose()

    async def profile(self, account: str | None = None, fresh: bool = False) -> Profile:
        """With `fresh`, the card is read again however recent the known profile is."""
        known = self.known
        is_loaded = not fresh and time.monotonic() < self._reload_at
        if known and is_loaded and self._is_valid(known, account):
            return known
        # Each account looks for itself, so that none waits for another's credentials.
        return await self._finding.run((account, fresh), partial(self._renew, account, fresh))

    async def learn(self, **facts: Any) -> None:
        """Change fields of the profile, because the agent has behaved otherwise than it said."""
        if self.known and (changed := replace(self.known, **facts)) != self.known:
            await self._save(changed)

    def _is_valid(self, profile: Profile, account: str | None) -> bool:
        may_see_more = profile.card_denied and account not in self._denied
        return abs(self._clock.now() - profile.found_at) < profile.valid_for and not may_see_more

    async def _renew(self, account: str | None, fresh: bool) -> Profile:
        await self._load()
        if self.known and not fresh and self._is_valid(self.known, account):
            return self.known
        credential = await self._credentials.get(account)
        try:
            found = await self._find(credential)
        except AgentError:
            if fresh or self.known is None:
                raise
            found = replace(self.known, valid_for=RECHECK_AFTER)
        if self.known and fresh:  # otherwise an hour has passed, and the URL is offered again
            found = replace(found, refused_push_url=self.known.refused_push_url)
        if found.card_denied:
            self._denied.add(account)
        found = replace(found, basis=self._basis, found_at=self._clock.now())
        await self._save(found)
        return found

    async def _load(self) -> None:
        """Take over what other processes have learnt."""
        before, encoded = self.known, await self._memory.load()
        self._reload_at = time.monotonic() + RECHECK_AFTER
        try:
            stored = msgspec.json.decode(encoded or "", type=Profile)
        except msgspec.DecodeError:
            return
        if stored.basis == self._basis and self.known is before:
            self.known = stored

    async def _save(self, profile: Profile) -> None:
        self.known = profile
        await self._memory.save(profile, jsontext.dumps(msgspec.to_builtins(profile)))

    async def _find(self, credential: Credential) -> Profile:
        must_have_card = card.is_card_url(self._agent_url)
        problem, statuses = None, set()
        for url in card.card_urls(self._agent_url):
            try:
                response, body = await self._get(url, credential)
                statuses.add(response.status_code)
                if response.is_success:
                    found = card.read_card(jsontext.loads(body, self._settings.max_depth))
                    if card.describes(found, url, self._agent_url):
                        return self._from_card(found, routes.public_part(response.url))
                elif must_have_card or (response.has_redirect_location and url != self._agent_url):
                    about = self._connection.about_redirect(response)
                    problem = problem or f"was answered with HTTP {response.status_code}{about}"
            except InvalidPayload as error:
                if card.is_card_url(url):  # else it is just a home page
                    problem = problem or f"is not valid: {error}"
            except AgentError as error:
                if not error.lost:
                    raise
                problem = f"cannot be read: {error}"
                if isinstance(error, AgentUnreachable):
                    statuses.add(504)
                    break

        is_outage = bool(statuses & {408, 429, 500, 502, 503, 504})
        is_denied = bool(statuses & {401, 403})
        if problem:
            problem = masked(f"card {problem}", credential.secrets)[:400]
            if must_have_card:
                if is_denied:
                    self._credentials.discard(credential)
                raise AgentError(f"{self._who} cannot be called, because its {problem}")
            log.warning("agent.card_ignored", source=self._name, error=f"its {problem}")
        if self.known and self.known.card_url:
            # A proxy may answer 404 while its agent restarts. But if the card is really gone, so
            # is its promise about repeated sends.
            return replace(
                self.known,
                valid_for=RECHECK_AFTER,
                card_problem=problem or "card cannot be read at present",
                keeps_keys_for=self.known.keeps_keys_for if is_outage or is_denied else None,
            )
        found_routes = routes.routes_without_card(self._source)
        profile = Profile(routes=found_routes, card_problem=problem, card_denied=is_denied)
        return self._with_learnt(
            replace(profile, valid_for=RECHECK_AFTER) if is_outage else profile
        )

    async def _get(self, url: httpx.URL, credential: Credential) -> tuple[httpx.Response, bytes]:
        """The JS SDK chooses a card by the version that is asked for. Others may refuse one."""
        for version in (
            [self._source.agent_protocol] if self._source.agent_protocol else ["1.0", "0.3"]
        ):
            headers = {"accept": "application/json", "a2a-version": version}
            request = Request(name="GetAgentCard", method="GET", url=url, headers=headers)
            with tracing.span(request.name, "CLIENT", source=self._name):
                async with (
                    within(self._settings.agent_timeout, "agent_timeout", self._who),
                    self._connection.open(self._who, request, credential) as response,
                ):
                    body = await self._connection.read(response)
            if response.status_code not in (400, 406):
                break
        return response, body

    def _from_card(self, found: card.Card, url: httpx.URL) -> Profile:
        if not any(each.binding for each in found.interfaces):
            offered = ", ".join(sorted({each.named_binding[:20] for each in found.interfaces})[:5])
            raise AgentError(
                f"{self._who} offers only {offered!r}. "
                "The receiver speaks JSON-RPC and HTTP+JSON, and not gRPC"
            )
        found_routes = routes.routes_from_card(found, url, self._source)
        return self._with_learnt(Profile(routes=found_routes, card_url=str(url), **found.facts()))

    def _with_learnt(self, found: Profile) -> Profile:
        """A new profile, with what calls have taught about the same routes."""
        if (earlier := self.known) and set(found.routes) == set(earlier.routes):
            found = replace(
                found,
                routes=earlier.routes,
                route_works=earlier.route_works,
                fetch_route=earlier.fetch_route,
                fetches=earlier.fetches,
                has_fetched=earlier.has_fetched,
            )
        return replace(found, lists=found.route.version == "1.0")
