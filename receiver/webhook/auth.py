"""Who may push: a source's tokens, signatures and JWTs, of which all that are set must pass."""

import asyncio
import base64
import hmac
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from receiver.errors import LedgerUnavailable
from receiver.intake.ledger_files import shares_token
from receiver.intake.push import Push
from receiver.ledger.deliveries.lookups import Lookups
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.tokens import is_one_task, token_hash
from receiver.settings import Settings, source_tokens
from receiver.settings.token_file import looks_generated
from receiver.settings.values import signing_key
from receiver.webhook.responses import Headers, HttpError

if TYPE_CHECKING:
    from receiver.webhook.jwts import JwtVerifier

_LOOKUP_TIMEOUT = 1.0  # leaves time to spool the push before its sender gives up
_TOKENS_REMEMBERED = 20_000
_SIGNATURE_HEADERS = (b"webhook-id", b"webhook-timestamp", b"webhook-signature")

Claims = dict[str, Any]  # of a JWT
# The first of some hashes that is known, if any; and those that could not be checked.
Lookup = tuple[str | None, tuple[str, ...]]


class LedgerTokens:
    """Looks up one-task tokens, and the generated tokens of other replicas.

    It remembers recent ones for when the ledger is down.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.generated: set[str] = set()  # the hashes of those that were found
        self._tokens = ledger.tokens
        self._lookups = Lookups(ledger.db)
        self._recent: dict[tuple[str, str], None] = {}  # source and hash, oldest first
        self._overdue: asyncio.Task[Lookup] | None = None  # while it lasts, no other is started

    async def find(self, source: str, hashes: list[str]) -> Lookup:
        if self._overdue is None or self._overdue.done():
            # Not cancelled when it is late: rolling back on a frozen connection would hang too.
            lookup = asyncio.create_task(self._look_up(source, hashes))
            await asyncio.wait([lookup], timeout=_LOOKUP_TIMEOUT)
            if lookup.done():
                return lookup.result()
            self._overdue = lookup
        return self._recall(source, hashes)

    async def _look_up(self, source: str, hashes: list[str]) -> Lookup:
        try:
            for hashed in hashes:
                if await self._tokens.known_hash(source, hashed):
                    self._remember(source, hashed)
                    return hashed, ()
                if await self._lookups.is_generated(hashed):
                    self.generated.add(hashed)
                    return hashed, ()
        except LedgerUnavailable:
            return self._recall(source, hashes)
        return None, ()

    def _recall(self, source: str, hashes: list[str]) -> Lookup:
        known = next((each for each in hashes if (source, each) in self._recent), None)
        return known, () if known else tuple(hashes)

    def _remember(self, source: str, hashed: str) -> None:
        self._recent[source, hashed] = None
        if len(self._recent) > _TOKENS_REMEMBERED:
            del self._recent[next(iter(self._recent))]


class Credentials:
    """One source's credentials. `previous` are those from before the settings were reloaded."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        ledger_tokens: LedgerTokens,
        previous: "Credentials | None",
    ) -> None:
        source = settings.source(name)
        self._name = name
        self._ledger_tokens = ledger_tokens
        self._shares_token = False
        self._tokens: list[bytes] = []
        self._requires_token = False
        self._needs_known_task = False
        self.signatures: Signatures | None = None
        self._jwts: JwtVerifier | None = None
        if settings.no_auth:
            return

        settings.require_secrets(f"sources.{name}.signing_secrets")
        self._tokens = [token.encode() for token in source_tokens(settings, name)]
        self._shares_token = shares_token(settings, name)
        # A source with nothing set is not open: it takes one-task tokens.
        other_method = source.signing_secrets or source.jwt
        self._requires_token = bool(self._tokens or source.expected_only or not other_method)
        if source.signing_secrets:
            tolerance = settings.signature_tolerance
            self.signatures = Signatures(source.signing_secrets, tolerance=tolerance)
        if source.jwt:
            from receiver.webhook import jwts  # PyJWT and httpx are slow to import

            # Any customer of an agent can make it sign a push to our URL, and name that URL as
            # its audience. Only an audience that was agreed on says whose task it is.
            self._needs_known_task = not (
                source.jwt.audience or self._requires_token or self.signatures
            )
            self._jwts = jwts.JwtVerifier(
                name,
                source.jwt,
                ca=source.agent_ca,
                push_url=settings.push_url(name),
                previous=previous._jwts if previous else None,
            )

    async def check_headers(self, headers: Headers) -> tuple[Push, Claims | None]:
        """Decide all that can be decided before the body is read. The push has no body yet."""
        offered = _offered_tokens(headers)
        matches = False
        hashes = []
        for token in offered:
            for expected in self._tokens:
                matches |= hmac.compare_digest(token.encode(), expected)
            if is_one_task(token):
                hashes.append(token_hash(token))
        if self._shares_token and not matches:
            generated = [token_hash(token) for token in offered if looks_generated(token)]
            matches = any(each in self._ledger_tokens.generated for each in generated)
            if not matches:
                hashes += generated
        push = Push(source=self._name)
        if hashes:  # even where none is required, since a one-task token carries the task's labels
            found, push.unchecked_tokens = await self._ledger_tokens.find(self._name, hashes)
            if found in self._ledger_tokens.generated:
                matches = True
            else:
                push.token = found
        push.needs_token = self._requires_token and not (matches or push.token)
        if push.needs_token and not push.unchecked_tokens:
            raise HttpError(401, self._why_refused(offered))

        if self.signatures:
            self.signatures.check_headers(headers)
        if not self._jwts:
            return push, None
        scheme, credential = _authorization(headers)
        claims = await self._jwts.claims(credential if scheme == "bearer" else "")
        push.needs_known_task = self._needs_known_task and not push.token
        if (task := claims.get("taskId")) is not None:
            push.claimed_task = str(task)
        return push, claims

    def is_verified(self, push: Push) -> bool:
        """Whether its headers alone show who sent it. A signature needs the body too."""
        signature_only = self.signatures and not (self._requires_token or self._jwts)
        return not (push.needs_token or push.needs_known_task or signature_only)

    def check_body(self, claims: Claims | None, headers: Headers, body: bytes) -> None:
        """Check the signatures of the body as it was sent, before it is decompressed."""
        if self.signatures:
            self.signatures.check_body(headers, body)
        if self._jwts and claims:
            self._jwts.check_body(claims, body)

    def _why_refused(self, offered: list[str]) -> str:
        if not offered:
            return "Send a token in X-A2A-Notification-Token, or as Authorization: Bearer."
        if not self._tokens:
            return "This source accepts only the one-task tokens that were made for it."
        return "The token is not one of this source's."


class Signatures:
    """Standard Webhooks `v1` signatures: HMAC-SHA256 over "id.timestamp.body"."""

    def __init__(self, secrets: Iterable[str], *, tolerance: float) -> None:
        self._keys = [signing_key(secret) for secret in secrets]
        self._tolerance = tolerance

    def check_headers(self, headers: Headers) -> None:
        for name in _SIGNATURE_HEADERS:
            if not headers.get(name):
                raise HttpError(
                    401, f"This source signs its pushes, and {name.decode()} is missing."
                )
        timestamp = headers[b"webhook-timestamp"]
        if not timestamp.isdigit() or abs(time.time() - float(timestamp)) > self._tolerance:
            raise HttpError(
                401, f"webhook-timestamp must be Unix seconds within {self._tolerance:g} s of now."
            )

    def check_body(self, headers: Headers, body: bytes) -> None:
        prefix = b"%s.%s." % (headers[b"webhook-id"], headers[b"webhook-timestamp"])
        offered = headers[b"webhook-signature"].split()
        for key in self._keys:
            mac = hmac.new(key, prefix, "sha256")
            mac.update(body)
            expected = b"v1," + base64.b64encode(mac.digest())
            if any(hmac.compare_digest(expected, signature) for signature in offered):
                return
        raise HttpError(401, "No v1 signature in webhook-signature matches the body.")


def _authorization(headers: Headers) -> tuple[str, str]:
    """The scheme in lower case, and the credential. Some senders give no scheme."""
    scheme, space, credential = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    return (scheme.lower(), credential.strip()) if space else ("", scheme)


def _offered_tokens(headers: Headers) -> list[str]:
    offered = [
        headers[name].decode("latin-1")
        for name in (b"x-a2a-notification-token", b"a2a-notification-token")
        if name in headers
    ]
    if b"authorization" in headers:
        scheme, credential = _authorization(headers)
        offered.append(credential)
        if scheme == "basic":
            with suppress(ValueError):
                decoded = base64.b64decode(credential + "==").decode()
                offered += [decoded, decoded.partition(":")[2]]
    return [token for token in dict.fromkeys(offered) if token]
