"""The text of `/metrics`: this process's counters, and figures that are read at each scrape."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import get_args

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from receiver import logs
from receiver.admin.context import AdminContext, WorkersStatus, WorkerState
from receiver.errors import LedgerUnavailable
from receiver.ledger.reports.rows import TASK_PROBLEMS
from receiver.ledger.runs.handlers import HandlerStatus
from receiver.ledger.runs.model import UNFINISHED

LEDGER_TIMEOUT = 8.0  # seconds. Prometheus gives up on a scrape after 10 by default.


class _Scrape(list[Metric]):
    """Metrics that are already read, in the shape that `generate_latest` takes."""

    def collect(self) -> Iterable[Metric]:
        return self

    def counter(self, name: str, meaning: str, value: float) -> None:
        self.append(CounterMetricFamily(f"receiver_{name}", meaning, value))

    def gauge(self, name: str, meaning: str, value: float | None) -> None:
        self.append(GaugeMetricFamily(f"receiver_{name}", meaning, value or 0))

    def gauges(self, name: str, meaning: str, label: str, values: Mapping[str, float]) -> None:
        self.append(family := GaugeMetricFamily(f"receiver_{name}", meaning, labels=[label]))
        for label_value, value in values.items():
            family.add_metric([label_value], value)


async def scrape(context: AdminContext) -> bytes:
    """Prometheus's text format. During an outage, only the ledger's figures are missing."""
    metrics, handlers = _Scrape(), dict[str, HandlerStatus]()
    with suppress(LedgerUnavailable, TimeoutError):
        async with asyncio.timeout(LEDGER_TIMEOUT):
            handlers = await context.handler_statuses()
            await _add_ledger(metrics, context, handlers)
    metrics.gauge("ledger_readable", "1 if this scrape could read the ledger.", bool(metrics))
    metrics += context.counters.collect(context.settings.sources, handlers)
    metrics += ProcessCollector(registry=None).collect()
    spool = context.intake.spool_status()
    metrics.gauge("dispatching", "1 if this process runs handlers.", context.dispatching())
    metrics.gauge("spool_pushes", "Pushes that wait in the spool for the ledger.", spool.entries)
    metrics.gauge("spool_bytes", "Size of the spool.", spool.bytes)
    metrics.gauge("spool_limit_bytes", "Size of a full spool.", spool.limit)
    metrics.counter("log_lines_dropped", "Lines that nobody read in time.", logs.dropped_lines())
    if context.workers:
        _add_workers(metrics, context.workers())
    return generate_latest(metrics)


def _add_workers(metrics: _Scrape, status: WorkersStatus) -> None:
    states, reload = [worker.state for worker in status.workers], status.last_reload
    by_state = {state: states.count(state) for state in get_args(WorkerState)}
    has_failed, at = (reload.error is not None, reload.at) if reload else (False, 0)
    metrics.gauges("workers", "Worker processes.", "state", by_state)
    metrics.counter("worker_restarts", "Workers that died or were stuck.", status.restarts)
    metrics.gauge("last_reload_failed", "1 if the last reload failed.", has_failed)
    metrics.gauge("last_reload_timestamp_seconds", "When the last reload ended, or 0.", at)


async def _add_ledger(
    metrics: _Scrape, context: AdminContext, handlers: Mapping[str, HandlerStatus]
) -> None:
    """It reads everything first, so that an outage adds nothing."""
    reports, agents = context.ledger.reports, await context.agent_statuses()
    summary, size, now = await reports.summary(), await reports.size(), context.ledger.clock.now()
    backlog = sum(summary.runs[state] for state in UNFINISHED)
    paused = {name: handler.paused for name, handler in handlers.items()}
    failing = {agent.source: max(0.0, now - (agent.failing_since or now)) for agent in agents}
    metrics.gauges("ledger_runs", "Runs in the ledger.", "state", summary.runs)
    metrics.gauges("ledger_sends", "Sends in the ledger.", "state", summary.sends)
    metrics.gauge("ledger_tasks", "Tasks in the ledger.", summary.tasks)
    metrics.gauge("ledger_updates", "Updates in the ledger.", summary.updates)
    metrics.gauge("ledger_refused", "Refused bodies kept.", summary.refused)
    metrics.gauge("ledger_bytes", "Size of the ledger.", size)
    metrics.gauge("backlog_runs", "Runs pending, running or retrying.", backlog)
    metrics.gauge("backlog_oldest_seconds", "Longest wait of a due run.", summary.oldest_due_age)
    metrics.gauge("queued_oldest_seconds", "Longest wait of a send.", summary.oldest_queued_age)
    metrics.gauge("open_questions", "Questions that have no reply.", summary.questions)
    for problem in ("overdue", "gone", "unfollowed"):
        meaning = f"Unfinished tasks {TASK_PROBLEMS[problem]}."
        metrics.gauge(f"{problem}_tasks", meaning, getattr(summary, problem))
    metrics.gauges("handler_paused", "1 if it is paused.", "handler", paused)
    metrics.gauges("agent_failing_seconds", "How long calls have been failing.", "source", failing)
