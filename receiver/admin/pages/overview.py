"""The pages that only show: the overview, and the agents."""

from litestar import Response, get

from receiver.admin import chart
from receiver.admin.requests import AnyRequest, context_of, field, page


@get("/")
async def overview(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    ledger = context.ledger
    span_name = field(request.query_params, "span", "|".join(chart.SPANS)) or "1h"
    span = chart.SPANS[span_name]
    traffic = await ledger.reports.traffic(steps=span.steps, minutes=span.minutes)
    return await page(
        request,
        "overview.html",
        summary=await ledger.reports.summary(),
        ledger_bytes=await ledger.reports.size(),
        tasks=(await ledger.reports.tasks(limit=6)).items,
        handlers=await context.handler_statuses(),
        agents=await context.agent_statuses(),
        workers=context.workers and context.workers(),
        spool=context.intake.spool_status(),
        restored=await ledger.restores.last(),
        ledger_error=ledger.health.last_error,
        push_config_command=context.push_config_command,
        sample_push=context.sample_push,
        chart=chart.lay_out(traffic, span),
        span_name=span_name,
        spans=chart.SPANS,
        series=chart.SERIES,
    )


@get("/agents")
async def agents(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    statuses = {agent.source: agent for agent in await context.agent_statuses()}
    return await page(request, "agents.html", sources=context.settings.sources, statuses=statuses)


ROUTES = [overview, agents]
