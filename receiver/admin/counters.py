"""The metrics that count what this process does. No label takes a value that a sender chooses."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, product
from typing import Any

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from receiver.dispatch.attempts import Finished
from receiver.intake.intake import Receipt

_ANSWER_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_HANDLER_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0)
_RESULTS = ("accepted", "duplicate", "invalid", "forbidden", "conflict")
_STATUSES = (200, 202, 400, 401, 403, 404, 408, 409, 413, 415, 422, 429, 500, 503)
_OUTCOMES = ("succeeded", "retrying", "failed", "rejected", "held")


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        names = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._sum)


class Counters:
    """Counts deliveries, answers and attempts.

    They are plain numbers, which only the ledger's event loop changes. prometheus-client's own
    would take six locks for each push.
    """

    def __init__(self) -> None:
        self._deliveries: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._answers = defaultdict(int, dict.fromkeys(_STATUSES, 0))
        self._runs: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._answer_seconds = _Histogram(_ANSWER_BUCKETS)
        self._handler_seconds = defaultdict[str, _Histogram](lambda: _Histogram(_HANDLER_BUCKETS))

    def count_delivery(self, source: str, receipt: Receipt) -> None:
        self._deliveries[source, receipt.result] += 1

    def count_answer(self, status: int, seconds: float) -> None:
        self._answers[status] += 1
        self._answer_seconds.observe(seconds)

    def count_attempt(self, finished: Finished) -> None:
        self._runs[finished.handler, finished.state] += 1
        self._handler_seconds[finished.handler].observe(finished.seconds)

    def collect(self, sources: Iterable[str], handlers: Iterable[str]) -> Iterator[Metric]:
        """Every series so far, and a zero for each one that these sources and handlers may get.

        Without the zero, Prometheus's `increase()` would miss a series' first event.
        """
        yield _counter(
            "receiver_deliveries",
            "Authenticated pushes and replayed entries, without streams and polls.",
            ["source", "result"],
            dict.fromkeys(product(sources, _RESULTS), 0) | self._deliveries,
        )
        answers = {(str(status),): count for status, count in self._answers.copy().items()}
        yield _counter(
            "receiver_answers", "Answers to pushes, by HTTP status.", ["status"], answers
        )
        family = HistogramMetricFamily(
            "receiver_answer_seconds", "Time from a push's arrival to its answer."
        )
        self._answer_seconds.add_to(family)
        yield family
        yield _counter(
            "receiver_runs",
            "Finished attempts, by the state in which they left their run.",
            ["handler", "outcome"],
            dict.fromkeys(product(handlers, _OUTCOMES), 0) | self._runs,
        )
        family = HistogramMetricFamily(
            "receiver_handler_seconds", "Time that an attempt took.", labels=["handler"]
        )
        for handler, histogram in self._handler_seconds.copy().items():
            histogram.add_to(family, handler)
        yield family


def _counter(name: str, text: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, text, labels=labels)
    for values, count in counts.items():
        family.add_metric(list(map(str, values)), count)
    return family
