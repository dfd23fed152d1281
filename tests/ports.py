import random
import socket
from contextlib import suppress


def free_port():
    """Below the range of outgoing connections, so that it stays free across a restart."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
