"""A proxy in front of an agent, which spoils the sends that it is told to, or goes down."""

import asyncio
import re
from contextlib import suppress

from tests.ports import free_port

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_GATEWAY_TIMEOUT = b"HTTP/1.1 504 Gateway Timeout\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


async def _read_message(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = _LENGTH.search(head)
    return head + await reader.readexactly(int(length[1]) if length else 0)


class Call:
    """One send. Each public method is a fault, and the connection is closed after it."""

    def __init__(self, request, caller, agent_port):
        self._request, self._caller, self._agent_port = request, caller, agent_port

    async def drop_the_answer(self):
        await self._ask()

    async def cut_the_answer_short(self):
        self._caller[1].write((await self._ask())[:-20])

    async def replace_the_answer_with_504(self):
        await self._ask()
        self._caller[1].write(_GATEWAY_TIMEOUT)

    async def delay_the_answer(self):
        """Pushes and other senders' searches overtake it."""
        answer = await self._ask()
        await asyncio.sleep(0.3)
        self._caller[1].write(answer.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))

    async def delay_the_answer_past_the_timeout(self):
        await self._ask()
        await self._caller[0].read()

    async def drop_the_request(self):
        pass

    async def delay_the_request_past_the_timeout(self):
        """The work starts after the sender has looked for it in vain."""
        with suppress(ConnectionError):
            await self._caller[0].read()
        await asyncio.sleep(0.5)
        await self._ask()

    async def _ask(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._agent_port)
        try:
            writer.write(self._request)
            return await _read_message(reader)
        finally:
            writer.close()


class Proxy:
    def __init__(self, agent_port):
        self.port = free_port()
        self._agent_port = agent_port
        self._connections = set()
        self._awaited = None  # the bytes to look for in a send, its fault, and a future
        self.faults_under_way = 0

    async def start(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self.port)

    async def stop(self):
        """Refuse new connections, and break those that are open."""
        self._server.close()
        while self._connections:
            for connection in self._connections:
                connection.cancel()
            await asyncio.wait(self._connections)

    async def next_send(self, containing, fault=None):
        """Wait for a send that has this text. `fault` names a method of `Call` to handle it."""
        self._awaited = containing.encode(), fault, asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait_for(self._awaited[2], 120)
        finally:
            self._awaited = None

    def _accept(self, reader, writer):
        self._connections.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            from_agent, to_agent = await asyncio.open_connection("127.0.0.1", self._agent_port)
            answers = asyncio.create_task(_pass_on(from_agent, writer))
            try:
                while not (fault := self._fault_for(request := await _read_message(reader))):
                    to_agent.write(request)
            finally:
                answers.cancel()
                to_agent.close()
            self.faults_under_way += 1
            try:
                await getattr(Call(request, (reader, writer), self._agent_port), fault)()
            finally:
                self.faults_under_way -= 1

    def _fault_for(self, request):
        if self._awaited and b'"SendMessage"' in request:
            text, fault, seen = self._awaited
            if text in request and not seen.done():
                seen.set_result(None)
                return fault
        return None


async def _pass_on(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
