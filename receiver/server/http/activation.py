"""Socket activation: listening sockets that a supervisor such as systemd keeps over restarts."""

import os
import socket

from receiver.errors import SetupError
from receiver.util.forks import keep_from_children

_FIRST_INHERITED = 3


def inherited_sockets() -> list[socket.socket]:
    """The sockets that `LISTEN_FDS` announces: the webhook's, then the admin's."""
    count = os.environ.pop("LISTEN_FDS", "") or "0"
    meant_for = os.environ.pop("LISTEN_PID", None)
    os.environ.pop("LISTEN_FDNAMES", None)
    if meant_for not in (None, str(os.getpid())):
        return []
    if count not in ("0", "1", "2"):
        raise SetupError(
            f"LISTEN_FDS is {count!r}. Pass one socket for the webhook, and optionally a second "
            "for the dashboard"
        )
    return [_adopt(_FIRST_INHERITED + index) for index in range(int(count))]


def _adopt(descriptor: int) -> socket.socket:
    problem = SetupError(
        f"LISTEN_FDS: descriptor {descriptor} is not a listening TCP socket. In a systemd socket "
        "unit, use ListenStream=ADDRESS:PORT and leave Accept=no"
    )
    try:
        sock = socket.socket(fileno=descriptor)
    except OSError:
        raise problem from None
    is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM
    if not is_tcp or _is_connected(sock):
        sock.close()
        raise problem
    sock.set_inheritable(False)
    keep_from_children(descriptor)
    return sock


def _is_connected(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True
