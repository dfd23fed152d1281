"""Sockets and locks that a handler's forked child, such as a pool's worker, must not keep open.

It would keep a dead sidecar's port taken, its senders waiting, and its replica alive.
"""

import os
from contextlib import suppress

_descriptors: dict[int, os.stat_result] = {}


def keep_from_children(descriptor: int) -> None:
    _descriptors[descriptor] = os.fstat(descriptor)


def _let_go() -> None:
    # Replaced and not closed, since the child's objects still hold these numbers.
    with open(os.devnull, "rb") as nothing:
        for descriptor, identity in _descriptors.items():
            with suppress(OSError):  # it may have been closed since, or its number reused
                if os.path.samestat(os.fstat(descriptor), identity):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _descriptors.clear()


os.register_at_fork(after_in_child=_let_go)
