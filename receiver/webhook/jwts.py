"""JWTs that an agent signs for each push."""

import hashlib
import json
import time
from typing import Any

import jwt

from receiver.settings import Jwt
from receiver.webhook.jwks import Key, KeySet
from receiver.webhook.responses import HttpError

# Asymmetric only: with HS256, anyone who has the public key could sign.
ALGORITHMS = [
    "EdDSA",
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
]

# PyJWT lets the plain errors through for claims and keys of an unexpected type.
_UNUSABLE = (jwt.PyJWTError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)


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
