"""JSON-RPC calls to one source's agent, bounded in time and size.

The SDK's client is not used: it drops `generation`, and calls whatever URL an agent card names.
"""

import asyncio
import uuid

import httpx

from receiver.agents import requests
from receiver.agents.requests import Request
from receiver.agents.sent import AgentError, AgentSilent
from receiver.clock import Clock
from receiver.errors import InvalidPayload, SetupError
from receiver.masking import masked
from receiver.protocol import jsontext
from receiver.protocol.decode import decode_value
from receiver.protocol.events import MessageEvent, Snapshot
from receiver.protocol.model import Json
from receiver.retry_after import seconds_to_wait
from receiver.settings import Settings

TASK_NOT_FOUND = -32001

# These come before the request is written, so the agent cannot have acted on it.
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


class Client:
    """Errors name the source and never the URL, which may hold a credential."""

    def __init__(
        self,
        settings: Settings,
        source: str,
        clock: Clock,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        configured = settings.source(source)
        if configured.agent is None:
            raise SetupError(
                f"the source {source!r} has no agent. Set `agent` under [sources.{source}] in "
                "receiver.toml to the URL of its JSON-RPC endpoint"
            )
        settings.require_secrets(f"sources.{source}.agent_headers")
        self.source = source
        self.protocol = configured.agent_protocol or "1.0"
        self._url = configured.agent
        self._settings = settings
        self._clock = clock
        self._secrets = list(configured.agent_headers.values())
        headers = httpx.Headers(
            {
                "A2A-Version": self.protocol,
                "Accept": "application/json",
                "Accept-Encoding": "identity",
                "Content-Type": "application/json",
            }
        )
        headers.update(configured.agent_headers)
        self._http = httpx.AsyncClient(
            headers=headers,
            transport=transport,
            # Connecting gives up before the call does, so that it is not taken for a lost answer.
            timeout=httpx.Timeout(None, connect=settings.agent_timeout / 2),
            # Servers close idle connections after as little as 5 s. A request that crosses such a
            # close would also look like a lost answer.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def send_message(
        self, message: Json, push_config: Json | None = None
    ) -> Snapshot | MessageEvent:
        request = requests.send_message(self.protocol, message, push_config)
        token = [push_config["token"]] if push_config else []
        return await self._call(request, [*self._secrets, *token])

    async def get_task(self, task_id: str) -> Snapshot:
        return await self._call_for_task(requests.get_task(self.protocol, task_id))

    async def cancel_task(self, task_id: str) -> Snapshot:
        return await self._call_for_task(requests.cancel_task(self.protocol, task_id))

    async def _call_for_task(self, request: Request) -> Snapshot:
        answer = await self._call(request, self._secrets)
        if not isinstance(answer, Snapshot) or answer.task_id != request.params["id"]:
            raise AgentError(f"{self._who(request)} answered with something other than that task")
        return answer

    async def _call(self, request: Request, secrets: list[str]) -> Snapshot | MessageEvent:
        who = self._who(request)
        response, body = await self._post(request)
        retry_after = seconds_to_wait(response.headers.get("Retry-After", ""), self._clock.now())
        try:
            document = jsontext.loads(body, max_depth=self._settings.max_depth)
        except InvalidPayload as error:
            document, unreadable = None, str(error)
        else:
            unreadable = "it has no result"
        fields = document if isinstance(document, dict) else {}

        if isinstance(refusal := fields.get("error"), dict) and type(refusal.get("code")) is int:
            code, words = refusal["code"], masked(str(refusal.get("message", "")), secrets)
            if code < 0 or response.is_success:  # else it is a gateway's, with an HTTP status
                raise AgentError(
                    f"{who} answered with error {code}: {words[:300]!r}",
                    code=code,
                    retry_after=retry_after,
                )
        if not response.is_success:
            raise AgentError(
                f"{who} answered with HTTP {response.status_code}{_advice(response)}",
                retry_after=retry_after,
                # A gateway's 502 or 504, or a bare 500, does not say how far the agent got.
                lost=response.is_server_error and response.status_code not in (501, 503),
            )
        if "result" not in fields:
            raise AgentError(f"{who} gave no JSON-RPC answer: {unreadable}", lost=True)
        try:
            answer = decode_value(fields["result"], max_id_length=self._settings.max_id_length)
        except InvalidPayload as error:
            raise AgentError(f"{who} gave an invalid answer: {error}", lost=True) from None
        if not isinstance(answer, Snapshot | MessageEvent):
            raise AgentError(f"{who} answered with neither a task nor a message", lost=True)
        return answer

    async def _post(self, request: Request) -> tuple[httpx.Response, bytes]:
        who, limit = self._who(request), self._settings.max_body_bytes
        call = jsontext.dumps({"jsonrpc": "2.0", "id": str(uuid.uuid4()), **request._asdict()})
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._settings.agent_timeout),
                self._http.stream("POST", self._url, content=call.encode()) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > limit:
                        raise AgentError(
                            f"{who} answered with over {limit} bytes (max_body_bytes)", lost=True
                        )
        except TimeoutError:
            waited = f"{self._settings.agent_timeout:g} s (agent_timeout)"
            raise AgentSilent(f"{who} did not answer within {waited}", lost=True) from None
        except _NOT_SENT as error:
            # The text of a LocalProtocolError quotes the offending header.
            cause = "" if isinstance(error, httpx.LocalProtocolError) else str(error)
            raise AgentError(f"{who} cannot be reached: {cause or type(error).__name__}") from None
        except httpx.HTTPError as error:
            raise AgentError(f"{who} broke off: {type(error).__name__}", lost=True) from None
        return response, bytes(body)

    def _who(self, request: Request) -> str:
        return f"{request.method}: the agent of source {self.source!r}"


def _advice(response: httpx.Response) -> str:
    if response.status_code in (401, 403):
        return ". Check agent_headers"
    if response.status_code in (404, 405) or response.is_redirect:
        return ". `agent` must be the exact URL of its JSON-RPC endpoint"
    return ""
