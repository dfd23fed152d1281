"""Who may push: a source's tokens, signatures and JWTs, of which all that are set must pass."""

import base64
from contextlib import suppress
from hmac import compare_digest
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from receiver.ledger import tokens
from receiver.ledger.ledger import Ledger
from receiver.protocol.events import Event
from receiver.settings import Settings, source_tokens
from receiver.webhook.responses import Headers, HttpError
from receiver.webhook.signatures import Signatures

if TYPE_CHECKING:
    from receiver.webhook.jwts import Jwts


class Sender(Struct, frozen=True):
    """What the headers of an admitted request have shown."""

    token: str | None  # the hash of its one-task token
    claims: dict[str, Any] | None
    proven: bool  # False while all rests on a signature over the body

    def check_task(self, event: Event) -> None:
        if self.claims and self.claims.get("taskId") not in (None, event.task_id):
            raise HttpError(403, "The JWT's taskId names another task than the body does.")


class Credentials:
    def __init__(self, settings: Settings, ledger: Ledger, name: str) -> None:
        source = settings.source(name)
        self._ledger = ledger
        self._name = name
        self._tokens: list[bytes] = []
        self._needs_token = False
        self._signatures: Signatures | None = None
        self._jwts: Jwts | None = None
        if settings.no_auth:
            return

        settings.require_secrets(f"sources.{name}.signing_secrets")
        self._tokens = [token.encode() for token in source_tokens(settings, name)]
        # A source with nothing set is not open: it takes one-task tokens.
        other_method = source.signing_secrets or source.jwt
        self._needs_token = bool(self._tokens or source.expected_only or not other_method)
        if source.signing_secrets:
            tolerance = settings.signature_tolerance
            self._signatures = Signatures(source.signing_secrets, tolerance=tolerance)
        if source.jwt:
            from receiver.webhook import jwts  # PyJWT and httpx are slow to import

            self._jwts = jwts.Jwts(name, source.jwt, push_url=settings.push_url(name))

    async def check_headers(self, headers: Headers) -> Sender:
        """All that can be decided before the body is read."""
        scheme, _, credential = headers.get("authorization", "").partition(" ")
        scheme, credential = scheme.lower(), credential.strip()
        offered = _offered_tokens(headers, scheme, credential)

        one_task = None
        standing = False
        for token in offered:
            # Looked up even where none is needed, since it carries the task's ref.
            if one_task is None and tokens.is_one_task(token):
                known = await self._ledger.tokens.known(self._name, token)
                one_task = tokens.token_hash(token) if known else None
            for expected in self._tokens:
                standing |= compare_digest(token.encode(), expected)
        if self._needs_token and not (standing or one_task):
            raise HttpError(401, self._why_not(offered))

        if self._signatures:
            self._signatures.check_headers(headers)
        claims = None
        if self._jwts:
            claims = await self._jwts.claims(credential if scheme == "bearer" else "")
        return Sender(one_task, claims, self._needs_token or bool(claims) or not self._signatures)

    def check_body(self, sender: Sender, headers: Headers, body: bytes) -> None:
        if self._signatures:
            self._signatures.check_body(headers, body)
        if self._jwts and sender.claims:
            self._jwts.check_body(sender.claims, body)

    def _why_not(self, offered: list[str]) -> str:
        if not offered:
            return "Send a token in X-A2A-Notification-Token, or as Authorization: Bearer."
        if not self._tokens:
            return "This source accepts only the one-task tokens that were made for it."
        return "The token is not one of this source's."


def _offered_tokens(headers: Headers, scheme: str, credential: str) -> list[str]:
    offered = [headers.get("x-a2a-notification-token"), headers.get("a2a-notification-token")]
    if scheme in ("bearer", "basic"):
        offered.append(credential)
    if scheme == "basic":
        with suppress(ValueError):
            decoded = base64.b64decode(credential + "==").decode()
            offered += [decoded, decoded.partition(":")[2]]
    return [token for token in offered if token]
