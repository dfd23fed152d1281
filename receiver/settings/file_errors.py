"""Telling a machine's trouble from a wrong path, when a file cannot be made at start."""

import errno

from receiver.errors import LedgerUnavailable, ReceiverError, SetupError

_OUTAGES = {
    errno.EDQUOT,
    errno.EFBIG,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOLCK,
    errno.ENOMEM,
    errno.ENOSPC,
    errno.ESTALE,
}


def file_error(error: OSError, message: str) -> ReceiverError:
    """LedgerUnavailable if a later start may work, as after a full disk. Else SetupError."""
    return LedgerUnavailable(message) if error.errno in _OUTAGES else SetupError(message)
