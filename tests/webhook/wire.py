"""HTTP written by hand, for what a well-behaved client cannot send."""

import json
import select
import socket
from typing import NamedTuple

from tests.support import TOKEN, encode

# What Java's client adds over plain HTTP.
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQAoAAA")


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


def head(length=None, *lines, path="/push", token=TOKEN):
    """A push's head. Without a length, its body is chunked."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    start = [f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}", framing]
    return "\r\n".join([*start, *lines, "", ""]).encode("latin-1")


def request(payload, *lines, **options):
    body = encode(payload)
    return head(len(body), *lines, **options) + body


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Wire:
    """One connection to a loopback port."""

    def __init__(self, port, timeout=30, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self._incoming = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._incoming.close()
        self.socket.close()

    def reply(self):
        first = self._incoming.readline()
        assert first, "the connection was closed without an answer"
        headers = {}
        while line := self._incoming.readline().strip():
            name, _, value = line.decode().partition(": ")
            headers[name.lower()] = value
        body = self._incoming.read(int(headers.get("content-length", 0)))
        return Reply(int(first.split()[1]), headers, body)

    def ask(self, data):
        self.send(data)
        return self.reply()

    def closed(self):
        """Wait for the next byte, and say whether the end came instead."""
        try:
            return self._incoming.read(1) == b""
        except ConnectionResetError:
            return True


def first_answered(*wires):
    """Of requests that compete, the one that gets an answer. The server picks which."""
    ready, _, _ = select.select([wire.socket for wire in wires], [], [], 30)
    (answered,) = (wire for wire in wires if wire.socket in ready)
    return answered
