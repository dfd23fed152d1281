"""Rate limits: on each source's deliveries, and on the log lines about denied requests."""

import time
from collections.abc import Sequence

from receiver.logs import log
from receiver.webhook.responses import HttpError


class Rate:
    """A token bucket: `burst` at once, and `per_second` in the long run."""

    def __init__(self, per_second: float, *, burst: float) -> None:
        self._per_second = per_second
        self._burst = self._left = burst
        self._counted_at = time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


_denials_logged = Rate(10, burst=100)  # strangers must not fill the disk


def log_denial(denied: HttpError, *, source: str | None, client: Sequence[object] | None) -> None:
    if _denials_logged.allows():
        log.warning(
            "delivery.denied",
            source=source,
            status=denied.status,
            reason=denied.cause or denied.detail,
            client=client[0] if client else None,
        )
