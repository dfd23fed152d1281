"""`/metrics`. Every label's value comes from the settings or the code, none from a sender.

The observers run for each delivery and attempt, always on the event loop. So they add to plain
numbers, without prometheus-client's locks and label lookups, and become its families at a scrape.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from receiver.admin.context import AdminContext
from receiver.dispatch.attempts import Finished
from receiver.errors import LedgerUnavailable
from receiver.intake.intake import Receipt
from receiver.ledger.report_rows import Summary
from receiver.ledger.runs.model import UNFINISHED

_ANSWER_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_HANDLER_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0)
_RESULTS = ("accepted", "duplicate", "invalid", "forbidden", "conflict")
_STATUSES = (200, 202, 400, 401, 403, 404, 408, 409, 413, 422, 429, 500, 503)
_OUTCOMES = ("succeeded", "retrying", "failed", "rejected", "held")


class _Times:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def report(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        bounds = [*map(str, self._bounds), "+Inf"]
        family.add_metric(
            labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum
        )


class Metrics(Collector):
    """Counts what this process does from now on, and reads the ledger's figures at each scrape."""

    def __init__(self, context: AdminContext) -> None:
        self._context = context
        # A series starts at 0, or `increase()` would miss its first event.
        self._deliveries = defaultdict(
            int, {(source, result): 0 for source in context.settings.sources for result in _RESULTS}
        )
        self._runs = defaultdict(
            int, {(handler, outcome): 0 for handler in context.handlers for outcome in _OUTCOMES}
        )
        self._answers = defaultdict(int, dict.fromkeys(_STATUSES, 0))
        self._answer_times = _Times(_ANSWER_BOUNDS)
        self._handler_times: dict[str, _Times] = defaultdict(lambda: _Times(_HANDLER_BOUNDS))
        self._ledger: list[Metric] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        context.intake.observers.append(self._delivered)
        context.answer_observers.append(self._answered)
        if context.dispatcher:
            context.dispatcher.observers.append(self._finished)

    def _delivered(self, source: str, receipt: Receipt) -> None:
        self._deliveries[source, receipt.result] += 1

    def _answered(self, status: int, seconds: float) -> None:
        self._answers[status] += 1
        self._answer_times.add(seconds)

    def _finished(self, finished: Finished) -> None:
        self._runs[finished.handler, finished.state] += 1
        self._handler_times[finished.handler].add(finished.seconds)

    async def scrape(self) -> bytes:
        """The text format. It answers without the ledger too, which is when it is needed most."""
        ledger = self._context.ledger
        figures = []
        with suppress(LedgerUnavailable):
            figures = list(
                _ledger_figures(await ledger.reports.summary(), await ledger.reports.size())
            )
        self._ledger = figures
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        deliveries = CounterMetricFamily(
            "receiver_deliveries", "Authenticated deliveries.", labels=["source", "result"]
        )
        for labels, count in self._deliveries.items():
            deliveries.add_metric(labels, count)
        answers = CounterMetricFamily(
            "receiver_answers", "Answers to pushes, by HTTP status.", labels=["status"]
        )
        for status, count in self._answers.items():
            answers.add_metric([str(status)], count)
        answer_times = HistogramMetricFamily(
            "receiver_answer_seconds", "Time from a push's arrival to its answer."
        )
        self._answer_times.report(answer_times, [])
        runs = CounterMetricFamily(
            "receiver_runs",
            "Finished attempts, by the state in which they left their run.",
            labels=["handler", "outcome"],
        )
        for labels, count in self._runs.items():
            runs.add_metric(labels, count)
        handler_times = HistogramMetricFamily(
            "receiver_handler_seconds", "Time that an attempt took.", labels=["handler"]
        )
        for handler, times in self._handler_times.items():
            times.report(handler_times, [handler])
        yield from (deliveries, answers, answer_times, runs, handler_times)

        dispatcher = self._context.dispatcher
        leading = bool(dispatcher and dispatcher.leading)
        yield GaugeMetricFamily("receiver_dispatching", "1 if this process runs handlers.", leading)
        yield GaugeMetricFamily(
            "receiver_ledger_readable",
            "1 if this scrape could read the ledger.",
            bool(self._ledger),
        )
        yield from self._ledger


def _ledger_figures(summary: Summary, size: int) -> Iterator[Metric]:
    runs = GaugeMetricFamily("receiver_ledger_runs", "Runs in the ledger.", labels=["state"])
    for state, count in summary.runs.items():
        runs.add_metric([state], count)
    yield runs
    backlog = sum(summary.runs[state] for state in UNFINISHED)
    yield GaugeMetricFamily("receiver_backlog_runs", "Runs pending, running or retrying.", backlog)
    yield GaugeMetricFamily(
        "receiver_backlog_oldest_seconds",
        "How long the longest-waiting run has been due without starting.",
        summary.oldest_due_age or 0,
    )
    yield GaugeMetricFamily("receiver_ledger_tasks", "Tasks in the ledger.", summary.tasks)
    yield GaugeMetricFamily("receiver_ledger_updates", "Updates in the ledger.", summary.updates)
    yield GaugeMetricFamily("receiver_ledger_refused", "Refused bodies kept.", summary.refused)
    yield GaugeMetricFamily("receiver_ledger_bytes", "Size of the ledger.", size)
