"""Who may push: a source's tokens, signatures and JWTs, of which all that are set must pass."""

import asyncio
import base64
from contextlib import suppress
from hmac import compare_digest
from typing import TYPE_CHECKING

from receiver.errors import LedgerUnavailable
from receiver.intake.push import Sender
from receiver.ledger.sends.tokens import Tokens, is_one_task, token_hash
from receiver.settings import Settings, source_tokens
from receiver.webhook.responses import Headers, HttpError
from receiver.webhook.signatures import Signatures

if TYPE_CHECKING:
    from receiver.webhook.jwts import JwtVerifier

_LOOKUP_TIMEOUT = 1.0  # leaves time to spool the push before its sender gives up
_TOKENS_REMEMBERED = 20_000

# The first of some hashes that is known, if any; and those that could not be checked.
Lookup = tuple[str | None, tuple[str, ...]]


class OneTaskTokens:
    """Looks tokens up in the ledger, and remembers recent ones for when the ledger is down."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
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
        one_task_tokens: OneTaskTokens,
        previous: "Credentials | None",
    ) -> None:
        source = settings.source(name)
        self._name = name
        self._one_task_tokens = one_task_tokens
        self._tokens: list[bytes] = []
        self._requires_token = False
        self._signatures: Signatures | None = None
        self._jwts: JwtVerifier | None = None
        if settings.no_auth:
            return

        settings.require_secrets(f"sources.{name}.signing_secrets")
        self._tokens = [token.encode() for token in source_tokens(settings, name)]
        # A source with nothing set is not open: it takes one-task tokens.
        other_method = source.signing_secrets or source.jwt
        self._requires_token = bool(self._tokens or source.expected_only or not other_method)
        if source.signing_secrets:
            tolerance = settings.signature_tolerance
            self._signatures = Signatures(source.signing_secrets, tolerance=tolerance)
        if source.jwt:
            from receiver.webhook import jwts  # PyJWT and httpx are slow to import

            self._jwts = jwts.JwtVerifier(
                name,
                source.jwt,
                ca=source.agent_ca,
                push_url=settings.push_url(name),
                previous=previous._jwts if previous else None,
            )

    @property
    def verifies_signatures(self) -> bool:
        return self._signatures is not None

    async def check_headers(self, headers: Headers) -> Sender:
        """Decide all that can be decided before the body is read."""
        offered = _offered_tokens(headers)
        matches = False
        hashes = []
        for token in offered:
            for expected in self._tokens:
                matches |= compare_digest(token.encode(), expected)
            if is_one_task(token):
                hashes.append(token_hash(token))
        # Looked up even where none is required, since a one-task token carries the task's labels.
        one_task, unchecked = (
            await self._one_task_tokens.find(self._name, hashes) if hashes else (None, ())
        )
        needs_token = self._requires_token and not (matches or one_task)
        if needs_token and not unchecked:
            raise HttpError(401, self._why_refused(offered))

        if self._signatures:
            self._signatures.check_headers(headers)
        claims = None
        if self._jwts:
            scheme, credential = _authorization(headers)
            claims = await self._jwts.claims(credential if scheme == "bearer" else "")
        # Any customer of an agent can make it sign a push, so that says nothing of whose it is.
        names_us = claims is None or bool(claims.get("aud"))
        has_other = self._requires_token or one_task or self._signatures
        needs_known_task = not (names_us or has_other)
        signature_only = self._signatures and not (self._requires_token or claims)
        return Sender(
            token=one_task,
            unchecked_tokens=unchecked,
            needs_token=needs_token,
            needs_known_task=needs_known_task,
            claims=claims,
            verified=not (needs_token or needs_known_task or signature_only),
        )

    def check_body(self, sender: Sender, headers: Headers, body: bytes) -> None:
        """Check the signatures of the body as it was sent, before it is decompressed."""
        if self._signatures:
            self._signatures.check_body(headers, body)
        if self._jwts and sender.claims:
            self._jwts.check_body(sender.claims, body)

    def _why_refused(self, offered: list[str]) -> str:
        if not offered:
            return "Send a token in X-A2A-Notification-Token, or as Authorization: Bearer."
        if not self._tokens:
            return "This source accepts only the one-task tokens that were made for it."
        return "The token is not one of this source's."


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
