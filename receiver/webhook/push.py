"""POST /push: authenticate, read, commit, answer.

An agent stands still until it is answered, so this is raw ASGI, with no framework on the way.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from receiver.errors import LedgerUnavailable
from receiver.intake.intake import Intake, Receipt, sender_key
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.settings import Settings
from receiver.webhook.auth import Credentials
from receiver.webhook.limits import Bodies, Rate, log_denial
from receiver.webhook.responses import (
    CANNOT_COMMIT,
    JSON,
    HttpError,
    HttpResponse,
    Receive,
    Scope,
    problem,
)

NO_SUCH_SOURCE = "There is no such source."
_REFUSALS = {"invalid": 400, "forbidden": 403, "conflict": 422}
_LOST_BODY = "The web server dropped the body of this Upgrade request. Run uvicorn with --http h11."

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
        self.settings = settings
        self.health = ledger.health
        self.stopping = False  # set it to make /readyz fail, while pushes are still accepted
        self._intake = intake
        self._observers = observers
        self._sources: dict[str, tuple[Credentials, Rate]] = {}
        for name, source in settings.sources.items():
            limit = source.rate_limit or settings.rate_limit
            self._sources[name] = Credentials(settings, ledger, name), Rate(limit, burst=limit)
        self._bodies = Bodies(settings)
        self._keys_in_flight: dict[tuple[str, str], asyncio.Future[Receipt]] = {}

    async def answer(self, source: str, scope: Scope, receive: Receive) -> HttpResponse:
        started = time.perf_counter()
        try:
            answer = _answer_to(await self._deliver(source, scope, receive))
        except HttpError as denied:
            answer = self._deny(source, scope, denied)
        except LedgerUnavailable as error:
            answer = self._deny(source, scope, HttpError(503, CANNOT_COMMIT, cause=str(error)))
        except Exception as error:
            log.error("server.error", cause=error, source=source)
            answer = problem(500, "The receiver failed. Its log has the cause.")
        for observe in self._observers:
            observe(answer.status, time.perf_counter() - started)
        return answer

    async def _deliver(self, source: str, scope: Scope, receive: Receive) -> Receipt:
        if source not in self._sources:
            raise HttpError(404, NO_SUCH_SOURCE)
        credentials, rate = self._sources[source]
        headers = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"]
        }
        sender = await credentials.check_headers(headers)
        body = await self._bodies.read(scope, receive, headers, sender.proven)
        try:
            if not body and "upgrade" in headers and headers.get("content-length") != "0":
                raise HttpError(400, _LOST_BODY)
            credentials.check_body(sender, headers, body)
            # Only now, so that strangers cannot use up a source's rate.
            if not rate.allows():
                raise HttpError(429, "This source is over its rate of deliveries a second.")
            key = sender_key(headers)

            def submit() -> asyncio.Future[Receipt]:
                check = sender.check_task if sender.claims else None
                return self._intake.receive(
                    body, source=source, sender_key=key, token=sender.token, check=check
                )

            return await (submit() if key is None else self._in_turn((source, key), submit))
        finally:
            self._bodies.release(body)

    async def _in_turn(
        self, key: tuple[str, str], submit: Callable[[], asyncio.Future[Receipt]]
    ) -> Receipt:
        """Wait for an earlier request with this key. The ledger then decides what this one is.

        A request holds its key only once its body is whole: a stalled copy blocks no other.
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

    def _deny(self, source: str, scope: Scope, denied: HttpError) -> HttpResponse:
        # A mistaken URL may have a token where the source should be.
        known = source if source in self._sources else None
        log_denial(denied, source=known, client=scope.get("client"))
        return problem(denied.status, denied.detail)


def _answer_to(receipt: Receipt) -> HttpResponse:
    if receipt.result == "accepted":
        return HttpResponse(202, JSON, _encode({"result": "accepted", "update": receipt.update}))
    if receipt.result == "duplicate":
        told = {"result": "duplicate", "update": receipt.update, "outcome": receipt.outcome}
        return HttpResponse(200, JSON, _encode(told))
    return problem(_REFUSALS[receipt.result], receipt.reason or receipt.result)
