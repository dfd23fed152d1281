"""What is asked of an agent, and what is known of it: how to call it, and what it can do."""

from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from receiver.protocol.digest import digest
from receiver.protocol.events import Snapshot
from receiver.protocol.model import Json
from receiver.settings import Settings
from receiver.util.loopback import is_loopback

Binding = Literal["JSONRPC", "HTTP+JSON"]
Version = Literal["1.0", "0.3"]
Verb = Literal["send", "stream", "get", "list", "cancel", "subscribe"]
Mode = Literal["push", "stream", "poll"]

STREAMING_PATH = "/message:stream"
PAGE_SIZE = 100  # the most that ListTasks allows
# Without `historyLength`, some servers leave out the history, which shows that a message arrived.
WHOLE_HISTORY = 2**31 - 1
SHORT_HISTORY = 10  # the most that LangGraph allows
IDEMPOTENT_SEND = "urn:a2a-receiver:idempotent-send:1"  # the extension that the guard declares


class Call(Struct, frozen=True, kw_only=True):
    """What is asked of an agent, whatever the route."""

    verb: Verb
    account: str | None = None  # whose credentials it carries
    identity: str | None = None  # it is made only with credentials that have this identity
    task_id: str | None = None
    context_id: str | None = None

    message: Json | None = None  # in A2A 1.0 JSON
    push_config: dict[str, Json] | None = None  # for each version
    idempotency_key: str | None = None
    accepted_output_modes: tuple[str, ...] = ()
    blocks: bool = False  # the agent is to answer the send only when the task ends or asks
    first_route_only: bool = False  # the message has been tried on the others already
    omits_history: bool = False  # the answer need not repeat the messages

    options: Json = {}  # further parameters of a get or a list, by their names in A2A


class Page(Struct, frozen=True):
    """One page of ListTasks."""

    tasks: list[Snapshot]
    next_token: str | None


class Route(Struct, frozen=True, kw_only=True):
    """One way of calling an agent."""

    url: str  # without the credentials and the query of the setting `agent`
    binding: Binding
    version: Version
    tenant: str | None = None
    streams_sends: bool = False  # for an agent that takes no plain send


class Need(Struct, frozen=True, array_like=True):
    """What one of a card's security schemes asks of a call."""

    scheme: str  # the card's name for it
    place: str  # "header", "query", "cookie" or "certificate"
    name: str
    prefix: str = ""  # of a header's value, such as "Bearer"


class Profile(Struct, frozen=True, kw_only=True):
    """The ledger stores it as JSON, so it holds no credential."""

    routes: tuple[Route, ...]  # the one that has worked, or should work, and then the fallbacks
    route_works: bool = False  # the agent has accepted a message on the first route
    fetch_route: Route | None = None  # where a get has worked
    card_url: str | None = None
    card_denied: bool = False  # there may be a card, for somebody with other credentials
    card_problem: str | None = None  # why something that was served as a card was of no use
    name: str | None = None
    offers_push: bool = True
    offers_streams: bool = False
    lists: bool = True
    fetches: bool = True  # False: it has no call that gets a task, or keeps no tasks
    has_fetched: bool = False  # a get has returned a task, so its "not found" can be trusted
    keeps_keys_for: float | None = None  # seconds for which it recognises a repeated send
    required_extensions: tuple[str, ...] = ()
    security: tuple[tuple[Need, ...], ...] = ()  # a call must meet all needs of one of these
    refused_options: tuple[str, ...] = ()  # of gets and lists
    refused_push_url: str | None = None  # digest
    basis: str = ""  # digest of the settings that it was found with
    found_at: float = 0
    valid_for: float = 3600  # seconds after which the card is read again

    @property
    def route(self) -> Route:
        return self.routes[0]


def update_mode(profile: Profile, settings: Settings, source: str) -> Mode:
    """How the updates of a new task will come."""
    if profile.route.streams_sends:
        return "stream"
    chosen = settings.source(source).updates
    if chosen == "push" or (chosen == "auto" and _can_push(profile, settings, source)):
        return "push"
    return mode_without_push(profile, settings, source)


def mode_without_push(profile: Profile, settings: Settings, source: str) -> Mode:
    return "stream" if can_subscribe(profile, settings, source) else "poll"


def can_subscribe(profile: Profile, settings: Settings, source: str) -> bool:
    """Whether to open a stream for a task that is under way."""
    chosen = settings.source(source).updates
    if chosen == "poll" or not settings.max_streams or profile.route.streams_sends:
        return False
    if chosen == "stream":
        return True
    # While anybody is subscribed, the Python SDK 0.3 stores each appended chunk twice. Nothing on
    # the wire tells it from the other servers of that version before the damage is done.
    return profile.offers_streams and profile.route.version == "1.0"


def _can_push(profile: Profile, settings: Settings, source: str) -> bool:
    push_url = settings.push_url(source)
    if not profile.offers_push or profile.refused_push_url == digest(push_url):
        return False
    ours, theirs = (urlsplit(url).hostname or "" for url in (push_url, profile.route.url))
    is_out_of_reach = is_loopback(ours) and not is_loopback(theirs)
    return not (is_out_of_reach and profile.offers_streams and settings.public_url is None)
