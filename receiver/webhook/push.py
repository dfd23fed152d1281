"""POST /push: authenticate, read, commit, answer.

An agent waits for the answer before it goes on, so this is raw ASGI without a framework.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec
from msgspec import Struct

from receiver.intake.intake import Intake, Receipt
from receiver.intake.pending import NotCommitted
from receiver.intake.push import Push, UnknownToken, sender_keys
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.settings import Settings
from receiver.util import tracing
from receiver.webhook.auth import Credentials, OneTaskTokens, Sender
from receiver.webhook.bodies import BodyReader
from receiver.webhook.limits import Rate, log_denial
from receiver.webhook.responses import (
    CANNOT_COMMIT,
    JSON,
    Headers,
    HttpError,
    HttpResponse,
    Receive,
    Scope,
    problem,
)

NO_SUCH_SOURCE = "There is no such source."
_REFUSALS = {"invalid": 400, "forbidden": 403, "conflict": 422}

AnswerObserver = Callable[[int, float], None]  # gets an answer's status, and the seconds it took

_encode = msgspec.json.Encoder().encode


class _Source(Struct, frozen=True):
    name: str
    credentials: Credentials
    rate: Rate


class PushRoute:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        observers: Sequence[AnswerObserver],
    ) -> None:
        self.health = ledger.health
        self.stopping = False  # set it to make /readyz fail, while pushes are still accepted
        self._intake = intake
        self._observers = observers
        self._one_task_tokens = OneTaskTokens(ledger.tokens)
        self._sources: dict[str, _Source] = {}
        self._bodies = BodyReader(settings)
        self._keys_in_flight: dict[tuple[str, str], asyncio.Future[Receipt]] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Use these settings from the next request on. If it raises, nothing has changed."""
        sources = {}
        for name, source in settings.sources.items():
            previous = self._sources[name].credentials if name in self._sources else None
            limit = source.rate_limit or settings.rate_limit
            sources[name] = _Source(
                name=name,
                credentials=Credentials(settings, name, self._one_task_tokens, previous),
                rate=Rate(limit, burst=limit),
            )
        self._sources = sources
        self.settings = self._bodies.settings = settings

    async def answer(self, source: str, scope: Scope, receive: Receive) -> HttpResponse:
        started = time.perf_counter()
        try:
            response = _response_to(await self._deliver(source, scope, receive))
        except HttpError as denied:
            response = self._deny(source, scope, denied)
        except UnknownToken as error:
            response = self._deny(source, scope, HttpError(401, str(error)))
        except NotCommitted as error:
            response = self._deny(source, scope, _unavailable(error), spooled=not error.not_spooled)
        except Exception as error:
            log.error("server.error", cause=error, source=source)
            response = problem(500, "The receiver failed. Its log has the cause.")
        for observe in self._observers:
            observe(response.status, time.perf_counter() - started)
        return response

    async def _deliver(self, name: str, scope: Scope, receive: Receive) -> Receipt:
        if (source := self._sources.get(name)) is None:
            raise HttpError(404, NO_SUCH_SOURCE)
        headers: Headers = dict(scope["headers"])
        sender = await source.credentials.check_headers(headers)
        body = await self._bodies.read(scope, receive, headers, verified=sender.verified)
        try:
            source.credentials.check_body(sender, headers, body)
            # Counted only now, so that strangers cannot use up a source's rate.
            if not sender.needs_token and not source.rate.allows():
                raise HttpError(429, "This source is over its rate of deliveries a second.")
            body = self._bodies.decompress(body, headers, verified=not sender.needs_token)
            parent = headers.get(b"traceparent", b"").decode("latin-1") or None
            with tracing.span("delivery", "SERVER", parent, source=name):
                receipt = await self._commit(source, sender, headers, body)
                if receipt.reason:
                    tracing.mark_failed(receipt.result)
                return receipt
        finally:
            self._bodies.release(body)

    def _commit(
        self, source: _Source, sender: Sender, headers: Headers, body: bytes
    ) -> Awaitable[Receipt]:
        key = former_key = None
        if b"idempotency-key" in headers or b"webhook-id" in headers:
            texts = {
                name: headers.get(name.encode(), b"").decode("latin-1")
                for name in ("idempotency-key", "webhook-id")
            }
            key, former_key = sender_keys(texts, signed=source.credentials.verifies_signatures)
        push = Push(
            id=self._intake.new_push_id(),
            source=source.name,
            body=body,
            sender_key=key,
            former_sender_key=former_key,
            token=sender.token,
            unchecked_tokens=sender.unchecked_tokens,
            needs_token=sender.needs_token,
            traceparent=tracing.traceparent(),
        )
        check = sender.check_task if sender.claims else None
        if key is None or sender.needs_token:
            return self._intake.push(push, check)
        return self._after_same_key((source.name, key), partial(self._intake.push, push, check))

    async def _after_same_key(
        self, key: tuple[str, str], submit: Callable[[], asyncio.Future[Receipt]]
    ) -> Receipt:
        """Wait for an earlier request with this key. The ledger then decides what this one is.

        A request holds its key only once its body is whole, so a stalled copy blocks no other.
        """
        if earlier := self._keys_in_flight.get(key):
            await asyncio.wait([earlier], timeout=self.settings.key_wait)
            if not earlier.done():
                raise HttpError(409, "An earlier request with this key is still being committed.")
            return await submit()
        self._keys_in_flight[key] = receipt = submit()
        try:
            return await receipt
        finally:
            del self._keys_in_flight[key]

    def _deny(
        self, source: str, scope: Scope, denied: HttpError, **members: object
    ) -> HttpResponse:
        # A mistaken URL may have a token where the source should be.
        known = source if source in self._sources else None
        log_denial(denied, source=known, client=scope.get("client"))
        return problem(denied.status, denied.detail, **members)


def _unavailable(error: NotCommitted) -> HttpError:
    if reason := error.not_spooled:
        outcome = f"The push was not kept, because {reason}."
    else:
        outcome = "The push is in the spool, and will be recorded from there."
    return HttpError(503, f"{CANNOT_COMMIT} {outcome}", cause=f"{error}. {outcome}")


def _response_to(receipt: Receipt) -> HttpResponse:
    if receipt.result == "accepted":
        return HttpResponse(202, JSON, _encode({"result": "accepted", "update": receipt.update}))
    if receipt.result == "duplicate":
        told = {"result": "duplicate", "update": receipt.update, "outcome": receipt.outcome}
        return HttpResponse(200, JSON, _encode(told))
    return problem(_REFUSALS[receipt.result], receipt.reason or receipt.result)
