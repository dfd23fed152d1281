"""POST /push: authenticate, read, commit, answer."""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from receiver.intake.intake import Intake, Receipt
from receiver.intake.pending import NotSpooled
from receiver.intake.push import Push, UnknownToken, WrongTask, sender_keys
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.settings import Settings
from receiver.util import tracing
from receiver.webhook.auth import Credentials, LedgerTokens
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
_REFUSALS = {"invalid": 400, "forbidden": 403, "too_large": 413, "conflict": 422}

AnswerObserver = Callable[[int, float], None]  # gets an answer's status, and the seconds it took

_encode = msgspec.json.Encoder().encode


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
        self._ledger_tokens = LedgerTokens(ledger)
        self._sources: dict[str, tuple[Credentials, Rate]] = {}
        self._bodies = BodyReader(settings)
        self._keys_in_flight: dict[tuple[str, str], asyncio.Future[Receipt]] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Use these settings from the next request on. If it raises, nothing has changed."""
        sources = {}
        for name, source in settings.sources.items():
            previous = self._sources[name][0] if name in self._sources else None
            limit = source.rate_limit or settings.rate_limit
            credentials = Credentials(settings, name, self._ledger_tokens, previous)
            sources[name] = credentials, Rate(limit, burst=limit)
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
        except WrongTask as error:
            response = self._deny(source, scope, HttpError(403, str(error)))
        except NotSpooled as error:
            response = self._deny(source, scope, _unavailable(error))
        except Exception as error:
            log.error("server.error", cause=error, source=source)
            response = problem(500, "The receiver failed. Its log has the cause.")
        for observe in self._observers:
            observe(response.status, time.perf_counter() - started)
        return response

    async def _deliver(self, name: str, scope: Scope, receive: Receive) -> Receipt:
        if name not in self._sources:
            raise HttpError(404, NO_SUCH_SOURCE)
        credentials, rate = self._sources[name]
        headers: Headers = dict(scope["headers"])
        push, claims = await credentials.check_headers(headers)
        verified = credentials.is_verified(push)
        body = await self._bodies.read(scope, receive, headers, verified=verified)
        try:
            credentials.check_body(claims, headers, body)
            # Counted only now, so that strangers cannot use up a source's rate.
            if not push.needs_token and not rate.allows():
                raise HttpError(429, "This source is over its rate of deliveries a second.")
            push.body = body = self._bodies.decompress(body, headers, verified=not push.needs_token)
            if b"idempotency-key" in headers or b"webhook-id" in headers:
                texts = _texts(headers, ("idempotency-key", "webhook-id"))
                signed = credentials.signatures is not None
                push.sender_key, push.former_sender_key = sender_keys(texts, signed=signed)
            parent = None
            if b"traceparent" in headers or b"baggage" in headers:
                parent = tracing.context(_texts(headers, tracing.HEADERS))
            with tracing.span("delivery", "SERVER", parent, source=name):
                push.traceparent = tracing.context()
                if push.sender_key is None or push.is_unchecked:
                    receipt = await self._intake.receive(push, source=name)
                else:
                    receipt = await self._after_same_key(push, (name, push.sender_key))
                if receipt.reason:
                    tracing.mark_failed(receipt.result)
                return receipt
        finally:
            self._bodies.release(body)

    async def _after_same_key(self, push: Push, key: tuple[str, str]) -> Receipt:
        """Wait for an earlier request with this key. The ledger then decides what this one is.

        A request holds its key only once its body is whole, so a stalled copy blocks no other.
        """
        if earlier := self._keys_in_flight.get(key):
            await asyncio.wait([earlier], timeout=self.settings.key_wait)
            if not earlier.done():
                raise HttpError(409, "An earlier request with this key is still being committed.")
            return await self._intake.receive(push, source=push.source)
        self._keys_in_flight[key] = receipt = self._intake.receive(push, source=push.source)
        try:
            return await receipt
        finally:
            del self._keys_in_flight[key]

    def _deny(self, source: str, scope: Scope, denied: HttpError) -> HttpResponse:
        # A mistaken URL may have a token where the source should be.
        known = source if source in self._sources else None
        log_denial(denied, source=known, client=scope.get("client"))
        return problem(denied.status, denied.detail)


def _unavailable(error: NotSpooled) -> HttpError:
    status, outcome = 503, f"The push was not kept, because {error.why}."
    if error.may_be_recorded:  # so its sender must not be asked to repeat it
        status, outcome = 500, f"The push may or may not be recorded, and {error.why}."
    return HttpError(status, f"{CANNOT_COMMIT} {outcome}", cause=f"{error}. {outcome}")


def _texts(headers: Headers, names: Sequence[str]) -> dict[str, str]:
    return {name: headers.get(name.encode(), b"").decode("latin-1") for name in names}


def _response_to(receipt: Receipt) -> HttpResponse:
    if receipt.result == "accepted":
        return HttpResponse(202, JSON, _encode({"result": "accepted", "update": receipt.update}))
    if receipt.result == "duplicate":
        told = {"result": "duplicate", "update": receipt.update, "outcome": receipt.outcome}
        return HttpResponse(200, JSON, _encode(told))
    if receipt.result == "spooled":
        return HttpResponse(202, JSON, _encode({"result": "spooled"}))
    return problem(_REFUSALS[receipt.result], receipt.reason or receipt.result)
