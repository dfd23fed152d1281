"""A source's public keys, fetched from its JWKS URL and kept through outages."""

import asyncio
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

_FETCH_TIMEOUT = 3.0  # a push waits for it, and senders give up after 5 s
_MAX_BYTES = 2**20
_REFETCH_BURST = 3


class Key(NamedTuple):
    id: object
    algorithm: object
    public: Any


class KeySet:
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
