"""The metrics that count what this process does. No label takes a value that a sender chooses."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product

from prometheus_client import Counter, Histogram, Metric

from receiver.dispatch.attempts import Finished
from receiver.intake.intake import Receipt

_ANSWER_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_HANDLER_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0)
_RESULTS = ("accepted", "duplicate", "invalid", "forbidden", "conflict")
_STATUSES = (200, 202, 400, 401, 403, 404, 408, 409, 413, 415, 422, 429, 500, 503)
_OUTCOMES = ("succeeded", "retrying", "failed", "rejected", "held")


class Counters:
    """Counts deliveries, answers and attempts, outside prometheus-client's global registry."""

    def __init__(self) -> None:
        deliveries = Counter(
            "receiver_deliveries",
            "Authenticated pushes and replayed entries, without streams and polls.",
            ["source", "result"],
            registry=None,
        )
        answers = Counter(
            "receiver_answers", "Answers to pushes, by HTTP status.", ["status"], registry=None
        )
        self._answer_seconds = Histogram(
            "receiver_answer_seconds",
            "Time from a push's arrival to its answer.",
            buckets=_ANSWER_BUCKETS,
            registry=None,
        )
        runs = Counter(
            "receiver_runs",
            "Finished attempts, by the state in which they left their run.",
            ["handler", "outcome"],
            registry=None,
        )
        handler_seconds = Histogram(
            "receiver_handler_seconds",
            "Time that an attempt took.",
            ["handler"],
            buckets=_HANDLER_BUCKETS,
            registry=None,
        )
        self._metrics = (deliveries, answers, self._answer_seconds, runs, handler_seconds)
        # `labels` validates and locks at each call, so each series is looked up only once.
        self._deliveries = cache(deliveries.labels)
        self._answers = cache(answers.labels)
        self._runs = cache(runs.labels)
        self._handler_seconds = cache(handler_seconds.labels)

    def count_delivery(self, source: str, receipt: Receipt) -> None:
        self._deliveries(source, receipt.result).inc()

    def count_answer(self, status: int, seconds: float) -> None:
        self._answers(status).inc()
        self._answer_seconds.observe(seconds)

    def count_attempt(self, finished: Finished) -> None:
        self._runs(finished.handler, finished.state).inc()
        self._handler_seconds(finished.handler).observe(finished.seconds)

    def collect(self, sources: Iterable[str], handlers: Iterable[str]) -> Iterator[Metric]:
        """Every series so far, and a zero for each one that these sources and handlers may get.

        Without the zero, Prometheus's `increase()` would miss a series' first event.
        """
        for source, result in product(sources, _RESULTS):
            self._deliveries(source, result)
        for status in _STATUSES:
            self._answers(status)
        for handler, outcome in product(handlers, _OUTCOMES):
            self._runs(handler, outcome)
        for metric in self._metrics:
            for family in metric.collect():
                # The library's switch for these extra series would also affect a host program.
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family
