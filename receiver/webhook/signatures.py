"""Standard Webhooks `v1` signatures: HMAC-SHA256 over "id.timestamp.body"."""

import base64
import hmac
import time
from collections.abc import Iterable

from receiver.settings.values import signing_key
from receiver.webhook.responses import Headers, HttpError

_HEADERS = (b"webhook-id", b"webhook-timestamp", b"webhook-signature")


class Signatures:
    def __init__(self, secrets: Iterable[str], *, tolerance: float) -> None:
        self._keys = [signing_key(secret) for secret in secrets]
        self._tolerance = tolerance

    def check_headers(self, headers: Headers) -> None:
        for name in _HEADERS:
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
