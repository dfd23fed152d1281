"""The text of `/metrics`: this process's counters, and figures that are read at each scrape."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

from msgspec import Struct
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from receiver import logs
from receiver.admin.context import AdminContext, WorkersStatus, WorkerState
from receiver.errors import LedgerUnavailable
from receiver.ledger.reports.rows import TASK_PROBLEMS, Summary
from receiver.ledger.runs.handlers import HandlerStatus
from receiver.ledger.runs.model import UNFINISHED
from receiver.ledger.tasks.following import AgentStatus

LEDGER_TIMEOUT = 8.0  # seconds. Prometheus gives up on a scrape after 10 by default.
_TASK_METRICS = {
    "questions": "receiver_open_questions",
    "overdue": "receiver_overdue_tasks",
    "gone": "receiver_gone_tasks",
    "unfollowed": "receiver_unfollowed_tasks",
}


class _Collected(Struct):
    """Metrics that are already read, in the shape that `generate_latest` takes."""

    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


async def scrape(context: AdminContext) -> bytes:
    """Prometheus's text format. During an outage, only the ledger's figures are missing."""
    ledger = context.ledger
    handlers: dict[str, HandlerStatus] = {}
    from_ledger: list[Metric] = []
    with suppress(LedgerUnavailable, TimeoutError):
        async with asyncio.timeout(LEDGER_TIMEOUT):
            handlers = await context.handler_statuses()
            paused = {name: handler.paused for name, handler in handlers.items()}
            from_ledger = [
                *_ledger_metrics(await ledger.reports.summary(), await ledger.reports.size()),
                _gauges("receiver_handler_paused", "1 if it is paused.", "handler", paused),
                _agent_metric(await context.agent_statuses(), ledger.clock.now()),
            ]
    readable = GaugeMetricFamily(
        "receiver_ledger_readable", "1 if this scrape could read the ledger.", bool(from_ledger)
    )
    metrics = [
        *context.counters.collect(context.settings.sources, handlers),
        *_process_metrics(context),
        *(_worker_metrics(context.workers()) if context.workers else ()),
        readable,
        *from_ledger,
    ]
    return generate_latest(_Collected(metrics))


def _process_metrics(context: AdminContext) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "receiver_dispatching", "1 if this process runs handlers.", context.dispatching()
    )
    spool = context.intake.spool_status()
    yield GaugeMetricFamily(
        "receiver_spool_pushes", "Pushes that wait in the spool for the ledger.", spool.entries
    )
    yield GaugeMetricFamily("receiver_spool_bytes", "Size of the spool.", spool.bytes)
    yield GaugeMetricFamily("receiver_spool_limit_bytes", "Size of a full spool.", spool.limit)
    yield CounterMetricFamily(
        "receiver_log_lines_dropped",
        "Log lines dropped because the output was not read in time.",
        logs.dropped_lines(),
    )
    yield from ProcessCollector(registry=None).collect()


def _worker_metrics(status: WorkersStatus) -> Iterator[Metric]:
    found = Counter(worker.state for worker in status.workers)
    by_state = {state: found[state] for state in get_args(WorkerState)}
    yield _gauges("receiver_workers", "Worker processes.", "state", by_state)
    yield CounterMetricFamily(
        "receiver_worker_restarts", "Workers that died or were stuck.", status.restarts
    )
    reload = status.last_reload
    yield GaugeMetricFamily(
        "receiver_last_reload_failed",
        "1 if the last reload failed.",
        bool(reload and reload.error is not None),
    )
    yield GaugeMetricFamily(
        "receiver_last_reload_timestamp_seconds",
        "When the last reload ended. 0 if there was none.",
        reload.at if reload else 0,
    )


def _ledger_metrics(summary: Summary, size: int) -> Iterator[Metric]:
    yield _gauges("receiver_ledger_runs", "Runs in the ledger.", "state", summary.runs)
    backlog = sum(summary.runs[state] for state in UNFINISHED)
    yield GaugeMetricFamily("receiver_backlog_runs", "Runs pending, running or retrying.", backlog)
    yield GaugeMetricFamily(
        "receiver_backlog_oldest_seconds",
        "How long the longest-waiting run has been due without starting.",
        summary.oldest_due_age or 0,
    )
    yield GaugeMetricFamily("receiver_ledger_tasks", "Tasks in the ledger.", summary.tasks)
    yield _gauges("receiver_ledger_sends", "Sends in the ledger.", "state", summary.sends)
    yield GaugeMetricFamily(
        "receiver_queued_oldest_seconds",
        "How long the oldest queued send has waited.",
        summary.oldest_queued_age or 0,
    )
    for problem, phrase in TASK_PROBLEMS.items():
        name, value = _TASK_METRICS[problem], getattr(summary, problem)
        yield GaugeMetricFamily(name, f"Unfinished tasks {phrase}.", value)
    yield GaugeMetricFamily("receiver_ledger_updates", "Updates in the ledger.", summary.updates)
    yield GaugeMetricFamily("receiver_ledger_refused", "Refused bodies kept.", summary.refused)
    yield GaugeMetricFamily("receiver_ledger_bytes", "Size of the ledger.", size)


def _agent_metric(agents: Iterable[AgentStatus], now: float) -> Metric:
    return _gauges(
        "receiver_agent_failing_seconds",
        "How long calls to the source's agent have been failing. 0 while they succeed.",
        "source",
        {agent.source: max(0.0, now - (agent.failing_since or now)) for agent in agents},
    )


def _gauges(name: str, documentation: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
