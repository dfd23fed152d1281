"""JWTs that an agent signs for each push, and the public keys that they are checked with."""

import asyncio
import hashlib
import json
import time
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
import jwt

from receiver.logs import log
from receiver.settings import Jwt
from receiver.util.bounded_read import TooLarge, read_bounded
from receiver.webhook.limits import Rate
from receiver.webhook.responses import HttpError

# Asymmetric only: with HS256, anyone who has the public key could sign.
ALGORITHMS = [
    "EdDSA",
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
]

# PyJWT lets the plain errors through for claims and keys of an unexpected type.
_UNUSABLE = (jwt.PyJWTError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_FETCH_TIMEOUT = 3.0  # a push waits for it, and senders give up after 5 s
_MAX_BYTES = 2**20
_REFETCH_BURST = 3


class Key(NamedTuple):
    id: object
    algorithm: object
    public: Any


class JwtVerifier:
    def __init__(
        self,
        source: str,
        settings: Jwt,
        *,
        ca: str | None,
        push_url: str,
        previous: "JwtVerifier | None",
    ) -> None:
        self._settings = settings
        self._push_url = push_url
        # Keys outlive a reload, during which the JWKS may be out of reach.
        self._keys: KeySet = (
            previous._keys
            if previous and previous._settings == settings
            else KeySet(source, settings)
        )
        self._keys.ca = ca

    async def claims(self, token: str) -> dict[str, Any]:
        """The claims of a token that is genuine, recent and meant for us."""
        try:
            header = jwt.get_unverified_header(token)
        except _UNUSABLE:
            raise HttpError(401, "This source needs a JWT, as Authorization: Bearer.") from None
        if header.get("alg") not in ALGORITHMS:
            raise HttpError(401, f"The JWT's algorithm must be one of {', '.join(ALGORITHMS)}.")
        claims = self._decode(token, header, await self._keys.cached())
        claims = claims or self._decode(token, header, await self._keys.refetched())
        if claims is None:
            raise HttpError(401, "The JWT is not signed by a key in the source's JWKS.")
        if int(claims["iat"]) < time.time() - self._settings.max_age - self._settings.leeway:
            raise HttpError(401, f"The JWT's iat is more than {self._settings.max_age:g} s old.")
        return claims

    def _decode(self, token: str, header: dict[str, Any], keys: list[Key]) -> dict[str, Any] | None:
        """The claims, or None if no key fits."""
        for key in keys:
            named = key.id is None or header.get("kid") in (None, key.id)
            if not named or key.algorithm not in (None, header["alg"]):
                continue
            try:
                return self._verified(token, key)
            except jwt.InvalidSignatureError:
                continue
            except jwt.InvalidTokenError as error:
                raise HttpError(401, f"The JWT is refused: {error}.") from None
            except _UNUSABLE:
                continue
        return None

    def _verified(self, token: str, key: Key) -> dict[str, Any]:
        audience = self._settings.audience
        # A token that names an audience must name us, even if the settings require none.
        if audience is None and jwt.decode(token, options={"verify_signature": False}).get("aud"):
            audience = self._push_url
        return jwt.decode(
            token,
            key.public,
            algorithms=ALGORITHMS,
            audience=audience,
            issuer=self._settings.issuer,
            leeway=self._settings.leeway,
            options={"require": ["iat"], "verify_sub": False, "verify_jti": False},
        )

    def check_body(self, claims: dict[str, Any], body: bytes) -> None:
        if "request_body_sha256" not in claims:
            return
        signed = str(claims["request_body_sha256"]).lower()
        if signed != hashlib.sha256(body).hexdigest() and signed != _compact_hash(body):
            raise HttpError(401, "The JWT's request_body_sha256 does not match the body.")


def _compact_hash(body: bytes) -> str | None:
    """Older agents hash their own compact rendering, which is not always what they send."""
    try:
        compact = json.dumps(json.loads(body), ensure_ascii=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        return None
    return hashlib.sha256(compact.encode("utf-8", "surrogatepass")).hexdigest()


class KeySet:
    """A source's keys, fetched from its JWKS URL and kept through outages."""

    def __init__(self, source: str, settings: Jwt) -> None:
        self.ca: str | None = None  # the source's `agent_ca`
        self._source = source
        self._settings = settings
        self._keys: list[Key] = []
        self._fresh_until = float("-inf")
        self._reachable = False
        self._fetching = asyncio.Lock()
        self._refetches = Rate(1 / settings.refetch_after, burst=_REFETCH_BURST)

    async def cached(self) -> list[Key]:
        """The known keys. When they are old, one push waits to renew them and others use them."""
        if self._keys and time.monotonic() > self._fresh_until and not self._fetching.locked():
            await self._fetch()
        return self._keys

    async def refetched(self) -> list[Key]:
        """Fetch the keys again for a token that none fits. Anyone can cause it, so it is rare."""
        if self._fetching.locked():
            async with self._fetching:
                pass
        elif self._refetches.allows():
            await self._fetch()
        if not self._reachable:
            raise HttpError(
                503, "The JWT fits no known key, and the source's JWKS cannot be fetched."
            )
        return self._keys

    async def _fetch(self) -> None:
        async with self._fetching:
            try:
                async with asyncio.timeout(_FETCH_TIMEOUT):
                    self._keys = _public_keys(await _download(self._settings.jwks_url, self.ca))
            except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
                # httpx's own messages can hold the URL, and the URL a credential.
                reason = (
                    str(error) if type(error) in (ValueError, TooLarge) else type(error).__name__
                )
                log.warning("jwks.unavailable", source=self._source, reason=reason)
                self._reachable = False
            else:
                self._reachable = True
            wait = self._settings.keep_keys if self._reachable else self._settings.refetch_after
            self._fresh_until = time.monotonic() + wait


def _new_client(ca: str | None) -> httpx.AsyncClient:
    """It trusts the usual authorities too, since the keys may be at an identity provider."""
    tls = httpx.create_ssl_context()
    if ca:
        tls.load_verify_locations(ca)
    return httpx.AsyncClient(verify=tls)


async def _download(url: str, ca: str | None) -> bytes:
    client = await asyncio.to_thread(_new_client, ca)  # it reads the CA certificates
    # Uncompressed, so that the size limit holds.
    async with client, client.stream("GET", url, headers={"accept-encoding": "identity"}) as reply:
        if reply.status_code != 200:
            raise ValueError(f"the JWKS URL answered {reply.status_code}")
        return await read_bounded(reply.aiter_raw(), _MAX_BYTES)


def _public_keys(body: bytes) -> list[Key]:
    try:
        entries = list(json.loads(body)["keys"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError('the answer is not JSON with a list of "keys"') from None
    keys = []
    for entry in entries:
        # An entry that we cannot use is skipped, and the others still count.
        with suppress(jwt.PyJWTError, ValueError, LookupError, TypeError):
            if entry["kty"] in ("RSA", "EC", "OKP") and entry.get("use", "sig") == "sig":
                keys.append(Key(entry.get("kid"), entry.get("alg"), jwt.PyJWK(entry).key))
    return keys
