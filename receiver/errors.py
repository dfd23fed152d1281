"""The errors that the receiver raises, and the two that handlers raise."""

import math

_CENTURY = 100 * 365 * 86400.0  # a later time might not fit in a datetime


class ReceiverError(Exception):
    """The base of every error of this package."""


class SetupError(ReceiverError):
    """A setting, a handler's registration or a ledger file is wrong. Commands exit with 2."""


class InvalidPayload(ReceiverError):
    """A body is not an A2A update. The message names the field."""


class LedgerUnavailable(ReceiverError):
    """The ledger cannot be reached or cannot commit. The same call may work later."""


class LedgerDamaged(LedgerUnavailable):
    """Part of the ledger's file is corrupt. Work that does not touch that part may succeed."""


class CommitUnknown(LedgerUnavailable):
    """A commit was begun and not confirmed, so it may have happened."""


class StatementFailed(ReceiverError):
    """The database refused a statement of `write_on_success` or of `schema`."""


class NotFound(ReceiverError):
    """A command or a request names a task or a send that the ledger does not have."""


class KeyConflict(ReceiverError):
    """A send or reply key was used before, with different content."""


class AgentError(ReceiverError):
    """A call to an agent failed. It is safe to repeat with the same key.

    `code` is the agent's JSON-RPC error code, or its equivalent over HTTP+JSON. `status` is the
    HTTP status of its answer, and `retry_after` its `Retry-After` in seconds. `lost` is true when
    the agent may have acted, although no answer says so.
    """

    def __init__(
        self,
        message: str,
        *,
        code: int | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        lost: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.retry_after = retry_after
        self.lost = lost


class Reject(ReceiverError):
    """Raise in a handler to end its run as `rejected`, without retries."""


class RetryLater(ReceiverError):
    """Raise in a handler to run again in `seconds`, without using up an attempt."""

    def __init__(self, seconds: float) -> None:
        if not math.isfinite(seconds):
            raise ValueError(f"RetryLater needs a finite number of seconds, not {seconds}")
        super().__init__(f"postponed for {seconds:g} s")
        self.seconds = min(max(0.0, float(seconds)), _CENTURY)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.seconds,), self.__dict__
