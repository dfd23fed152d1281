"""`replay --to`: pushing entries to a running sidecar, one at a time to keep their order."""

import asyncio
from contextlib import suppress

import httpx

from receiver.errors import ReceiverError, SetupError
from receiver.replay.feed import objection
from receiver.replay.files import FileEntry
from receiver.settings import (
    DEFAULT_SOURCE,
    Settings,
    has_generated_token,
    source_tokens,
    token_path,
    values,
)

_SENDER_KEY_HEADERS = ("idempotency-key", "webhook-id")
_BUSY = (409, 429, 503)
_TRIES = 5
_LONGEST_WAIT = 30


class Pusher:
    def __init__(self, url: str, settings: Settings, source: str | None) -> None:
        try:
            self._url = httpx.URL(values.url(url))
        except (ValueError, httpx.InvalidURL):
            raise SetupError("--to must be a URL, such as http://127.0.0.1:8080") from None
        path = self._url.path.rstrip("/")
        folder, _, last = path.rpartition("/")
        if folder.endswith("/push"):
            settings.source(last)
            path, source = folder, source or last
        self._path = path.removesuffix("/push") + "/push"
        self._settings = settings
        self._source = source
        self._tokens: dict[str, tuple[str, ...]] = {}
        # With its own transport the client ignores HTTP_PROXY, which would get to see the token.
        self._client = httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(), timeout=60)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def push(self, entry: FileEntry) -> tuple[str, str]:
        """The delivery's fate, and what the sidecar said about it."""
        source = self._source or entry.source or DEFAULT_SOURCE
        if problem := objection(entry, source, self._settings):
            return "refused", problem
        try:
            answer = await self._post(entry, source)
        except httpx.LocalProtocolError:
            return "refused", "its sender key cannot be sent in a header"
        except httpx.HTTPError as error:
            raise ReceiverError(
                f"stopped at {entry.place}: no answer from {self._url.netloc.decode()} "
                f"({str(error) or type(error).__name__})"
            ) from None
        said = {}
        with suppress(ValueError, TypeError):
            said = dict(answer.json())
        if answer.is_success and said.get("result") in ("accepted", "duplicate"):
            return said["result"], f"update {said.get('update')}"
        detail = said.get("detail", "and not in a sidecar's words: check the URL")
        return "refused", f"{answer.status_code} {detail}"

    def _known_tokens(self, source: str) -> tuple[str, ...]:
        settings = self._settings
        if has_generated_token(settings, source) and not token_path(settings).exists():
            return ()  # no sidecar would know one that is generated now
        return source_tokens(settings, source)

    async def _post(self, entry: FileEntry, source: str) -> httpx.Response:
        if source not in self._tokens:
            self._tokens[source] = self._known_tokens(source)
        # A recording's credentials stay behind: they were meant for another address.
        headers = {name: entry.headers.get(name, "") for name in _SENDER_KEY_HEADERS}
        headers["x-a2a-notification-token"] = next(iter(self._tokens[source]), "")
        headers["content-type"] = "application/json"
        request = self._client.build_request(
            "POST",
            self._url.copy_with(path=self._path + f"/{source}" * (source != DEFAULT_SOURCE)),
            content=entry.body,
            headers=[
                (name.encode(), value.encode("latin-1", "backslashreplace"))
                for name, value in headers.items()
                if value
            ],
        )
        answer = await self._client.send(request)
        for _ in range(_TRIES - 1):
            if answer.status_code not in _BUSY:
                break
            wait = answer.headers.get("retry-after", "")
            await asyncio.sleep(min(float(wait), _LONGEST_WAIT) if wait.isdecimal() else 1)
            answer = await self._client.send(request)
        return answer
