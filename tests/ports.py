"""Loopback ports that stay free until a test listens on them, and across its restarts."""

import atexit
import socket

# Below the range of outgoing connections.
_FIRST, _END, _BLOCK = 15000, 32000, 100


def _bind(sock, port):
    try:
        sock.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


def _own_ports():
    """A process owns a block of TCP ports for as long as it holds the first as a UDP port."""
    for first in range(_FIRST, _END, _BLOCK):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        if _bind(claim, first):
            atexit.register(claim.close)
            yield from range(first, first + _BLOCK)
        else:
            claim.close()


_ports = _own_ports()


def free_port():
    """One that no other call is given, in this process or in another that runs tests."""
    for port in _ports:
        with socket.socket() as probe:
            if _bind(probe, port):
                return port
    raise RuntimeError(f"no port from {_FIRST} to {_END} is left")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
