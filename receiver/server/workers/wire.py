"""The messages between the sidecar and a worker, and their encoding.

    sidecar                    worker
                         <-    Loaded       it has imported the app
    Start                ->
                         <-    Ready        it has run `schema` and entered `lifespan`
    Execute, Execute ... ->
                         <-    a receipt    written before any of those handlers is called
                         <-    Finished, Finished ...
    Stop                 ->

Messages travel in batches: four bytes of length, one for the format, then a msgpack array.

A receipt is the id of the last attempt that may have started. If the worker dies, later ones have
not. Receipts have a pipe of their own, which does not wake the sidecar: it reads them when it
checks on the worker.
"""

import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from receiver.dispatch.executor import Ending
from receiver.ledger.runs.model import Attempt, Policy
from receiver.server.workers.parameters import as_base_type
from receiver.settings import Settings

M = TypeVar("M")

RECEIPT = struct.Struct("!Q")
_HEADER = struct.Struct("!I?")  # the length, and whether the batch is pickled
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=as_base_type).encode


class _Message(Struct, tag=True, array_like=True, frozen=True):
    pass


class Start(_Message, frozen=True):
    settings: bytes  # pickled


class Execute(_Message, frozen=True):
    id: int  # counts up from 1 for each worker
    attempt: Attempt


class Cancel(_Message, frozen=True):
    id: int


class Ping(_Message, frozen=True):
    """Answered with `Pong`, unless the worker's event loop is blocked."""


class Stop(_Message, frozen=True):
    """Leave `lifespan` and exit."""


class Loaded(_Message, frozen=True):
    settings: bytes | None  # pickled; None if the worker was not asked to read them
    # Importing the app may have changed these, as `load_dotenv()` does.
    environ: dict[str, str]
    folder: str

    def read_settings(self) -> Settings:
        assert self.settings is not None
        settings: Settings = pickle.loads(self.settings)
        return settings


class Ready(_Message, frozen=True):
    app: str
    policies: tuple[Policy, ...]


class StartFailed(_Message, frozen=True):
    message: str
    is_outage: bool  # so a later start may succeed without any change


class Pong(_Message, frozen=True):
    pass


class Finished(_Message, frozen=True):
    """An `AttemptResult`, without the exception, whose class may be the user's."""

    id: int
    ending: Ending
    seconds: float = 0.0
    error: str | None = None
    traceback: str = ""
    delay: float = 0.0
    writes: bytes = b""  # pickled, after `parameters.portable`


class Stuck(_Message, frozen=True):
    """The attempt has outlived its timeout, and will not stop."""

    id: int


class Terminated(_Message, frozen=True):
    """The worker itself has got SIGTERM, and asks to be replaced."""


Command = Start | Execute | Cancel | Ping | Stop
Report = Loaded | Ready | StartFailed | Pong | Finished | Stuck | Terminated


def encode(batch: Sequence[Command | Report]) -> bytes:
    try:
        body, is_pickled = _encode_msgpack(batch), False
    except UnicodeEncodeError:  # a task id or an error may hold a lone surrogate
        body, is_pickled = (
            pickle.dumps(msgspec.to_builtins(batch, builtin_types=[bytes], enc_hook=as_base_type)),
            True,
        )
    return _HEADER.pack(len(body), is_pickled) + body


class Decoder(Generic[M]):
    """Turns a stream of bytes, however it is cut, back into messages."""

    def __init__(self, batch_type: type[list[M]]) -> None:
        self._batch_type = batch_type
        self._decode_msgpack = msgspec.msgpack.Decoder(batch_type).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            length, is_pickled = _HEADER.unpack_from(buffer)
            end = _HEADER.size + length
            if len(buffer) < end:
                return
            body = buffer[_HEADER.size : end]
            del buffer[:end]
            if is_pickled:
                plain: Any = pickle.loads(body)
                yield from msgspec.convert(plain, self._batch_type)
            else:
                yield from self._decode_msgpack(body)
