"""A server with no framework that answers at once, to show how fast the client can go."""

import asyncio
import sys

import uvloop

from tests.bench.client import message_size


class InstantAnswers(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport = transport
        self._buffer = b""

    def data_received(self, data):
        self._buffer += data
        if self._buffer.startswith(b"GET") or message_size(self._buffer) is not None:
            self._buffer = b""
            self._transport.write(b"HTTP/1.1 202 Accepted\r\ncontent-length: 2\r\n\r\n{}")


async def serve(port):
    server = await asyncio.get_running_loop().create_server(InstantAnswers, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
