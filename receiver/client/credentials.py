"""What shows an agent who is calling: fixed headers, an OAuth token, and a command's headers."""

import asyncio
import math
import os
import signal
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote_plus

import httpx
import msgspec
from msgspec import Struct

from receiver.client.connection import Connection, Credential
from receiver.client.errors import AgentUnreachable, read_error
from receiver.errors import AgentError, InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.model import present
from receiver.protocol.text_files import open_text
from receiver.settings import OAuth, Settings, values
from receiver.settings.model import Command
from receiver.util.bounded_read import TooLarge, read_bounded
from receiver.util.clock import Clock
from receiver.util.masking import credentials_in, masked
from receiver.util.shared_calls import SharedCalls

_FILE_PREFIX = "file:"
_MAX_BYTES = 65536  # of a header's file, and of what a command prints
_RENEW_EARLY = 60.0  # seconds before a credential expires, or half of its life if that is less
_MAX_ACCOUNTS = 10_000  # whose headers are kept. The oldest are asked for again.
_FRAMING = ("content-length", "transfer-encoding")

_Issuer = tuple[str, str | None]  # the setting, and the account


class _Token(Struct):
    access_token: str
    expires_in: float | None = None


class _Issued(Struct):
    """What a command prints, and what is made of a token."""

    headers: dict[str, str]
    expires_in: float | None = None


class Credentials:
    def __init__(
        self, settings: Settings, source: str, clock: Clock, connection: Connection
    ) -> None:
        self._name = source
        self._source = settings.source(source)
        self._url = httpx.URL(self._source.agent or "")
        self._timeout = settings.agent_timeout
        self._clock = clock
        self._connection = connection
        self._kept: dict[_Issuer, tuple[dict[str, str], float]] = {}  # with the time to renew
        self._issuing: SharedCalls[dict[str, str]] = SharedCalls()
        self._secrets = [*credentials_in(self._url.params), self._url.password]
        if oauth := self._source.agent_oauth:
            self._secrets.append(oauth.client_secret)

    async def aclose(self) -> None:
        await self._issuing.aclose()

    async def get(self, account: str | None) -> Credential:
        """Raises `AgentUnreachable`, never with `lost`."""
        headers = {
            name.lower(): self._read_file(name, value) if value.startswith(_FILE_PREFIX) else value
            for name, value in self._source.agent_headers.items()
        }
        if self._url.userinfo:
            headers["authorization"] = _basic(self._url.username, self._url.password)
        secrets = [*self._secrets, *credentials_in(headers)]
        for issuer in self._issuers(account):
            issued, renew_at = self._kept.get(issuer, ({}, -math.inf))
            if self._clock.now() >= renew_at:
                issued = await self._issuing.run(issuer, partial(self._issue, issuer))
            headers |= issued
            secrets += issued.values()
        return Credential(account, headers, secrets)

    def discard(self, refused: Credential) -> bool:
        """The agent has refused these headers. Returns whether new ones can be had."""
        issuers = self._issuers(refused.account)
        for issuer in issuers:
            # Another call may have renewed them already.
            if issuer in self._kept and self._kept[issuer][0].items() <= refused.headers.items():
                del self._kept[issuer]
        return bool(issuers)

    def _issuers(self, account: str | None) -> list[_Issuer]:
        issuers: list[_Issuer] = [("agent_oauth", None), ("agent_credentials", account or None)]
        return [each for each in issuers if getattr(self._source, each[0])]

    async def _issue(self, issuer: _Issuer) -> dict[str, str]:
        (setting, account), asked_at = issuer, self._clock.now()
        if setting == "agent_oauth":
            issued = await self._request_token(getattr(self._source, setting))
        else:
            issued = await self._run(getattr(self._source, setting), account)
        life = math.inf if issued.expires_in is None else issued.expires_in
        self._kept.pop(issuer, None)
        if len(self._kept) >= _MAX_ACCOUNTS:
            del self._kept[next(iter(self._kept))]
        self._kept[issuer] = issued.headers, asked_at + max(life - _RENEW_EARLY, life / 2)
        return issued.headers

    def _read_file(self, header: str, value: str) -> str:
        """Read for each call, so that a rotated file is used at once."""
        path = Path(value.removeprefix(_FILE_PREFIX))
        try:
            with path.open("rb") as file, open_text(file) as text:
                return values.header_value(text.read(_MAX_BYTES).strip())
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except ValueError:
            problem = "must hold one line of ASCII text"
        raise AgentUnreachable(
            f"sources.{self._name}.agent_headers.{header}: the file {path} {problem}"
        )

    async def _request_token(self, oauth: OAuth) -> _Issued:
        who = f"the token endpoint of source {self._name!r} (agent_oauth)"
        form = present(
            grant_type="client_credentials",
            scope=" ".join(oauth.scopes) or None,
            audience=oauth.audience,
            resource=oauth.resource,
        )
        basic = _basic(quote_plus(oauth.client_id), quote_plus(oauth.client_secret))
        in_form = {"client_id": oauth.client_id, "client_secret": oauth.client_secret}
        tries = [(form, {"authorization": basic}), (form | in_form, {})]  # servers take either
        # RFC 6749 has the pair form-encoded, and many servers do not decode it.
        if (plain := _basic(oauth.client_id, oauth.client_secret)) != basic:
            tries.insert(0, (form, {"authorization": plain}))
        try:
            for fields, headers in tries:
                status, body = await self._connection.post(who, oauth.token_url, fields, headers)
                if status not in (400, 401):
                    break
        except AgentError as error:
            raise AgentUnreachable(str(error)) from None  # not `lost`: the agent was not called
        try:
            document = jsontext.loads(body)
        except InvalidPayload:
            document = body.decode(errors="replace")
        if status != 200:
            words = masked(read_error(document, status)[1], [*self._secrets, basic, plain])
            raise AgentUnreachable(f"{who} answered with HTTP {status}: {words[:300]!r}")
        try:
            token = msgspec.convert(document, _Token, strict=False)
            bearer = f"Bearer {values.header_value(token.access_token)}"
        except ValueError:
            raise AgentUnreachable(f"{who} gave no usable access_token") from None
        return _Issued({"authorization": bearer}, token.expires_in or None)

    async def _run(self, command: Command, account: str | None) -> _Issued:
        """Errors never quote what the command has printed, on either stream."""
        variables = {"RECEIVER_SOURCE": self._name, "RECEIVER_ACCOUNT": account or ""}
        try:
            async with asyncio.timeout(self._timeout):
                status, printed = await _output_of(command, variables)
            if status == 0 and (issued := _read_issued(printed)):
                return issued
            problem = (
                f"ended with status {status}"
                if status
                else 'did not print {"headers": {"NAME": "VALUE"}, "expires_in": SECONDS} alone, '
                "with each value as one line of ASCII"
            )
            problem += ". Run it by hand to see its output, which is never logged"
        except TimeoutError:
            problem = f"did not end within {self._timeout:g} s (agent_timeout)"
        except TooLarge:
            problem = f"printed more than {_MAX_BYTES} bytes"
        except OSError as error:
            problem = f"cannot be started: {command.arguments[0]!r}: {error.strerror}"
        except ValueError:
            problem = "cannot be started: no environment variable can hold that account"
        about = f"for the account {account[:100]!r}" if account else "without an account"
        raise AgentUnreachable(f"sources.{self._name}.agent_credentials, run {about}, {problem}")


async def _output_of(command: Command, variables: dict[str, str]) -> tuple[int, bytes]:
    if "\0" in "".join(variables.values()):
        raise ValueError  # uvloop would cut the value short there, and so name another account
    process = await asyncio.create_subprocess_exec(
        *command.arguments,
        cwd=command.folder,
        env=os.environ | variables,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # so that its own children can be ended with it
    )
    assert process.stdout
    try:
        printed = await read_bounded(_pieces(process.stdout), _MAX_BYTES)
        return await process.wait(), printed
    except BaseException:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # a child that has left the group may hold the pipe open
            await asyncio.wait_for(process.communicate(), 1)
        raise


async def _pieces(stream: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while piece := await stream.read(_MAX_BYTES):
        yield piece


def _read_issued(printed: bytes) -> _Issued | None:
    try:
        issued = msgspec.convert(jsontext.loads(printed), _Issued, strict=False)
        headers = {name.lower(): values.header_value(each) for name, each in issued.headers.items()}
    except (ValueError, InvalidPayload):
        return None
    is_valid = all(values.is_header_name(name) and name not in _FRAMING for name in headers)
    return _Issued(headers, issued.expires_in) if is_valid else None


def _basic(name: str, password: str) -> str:
    return f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"
