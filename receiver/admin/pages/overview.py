"""The pages that only show: the overview, and the agents."""

from litestar import Response, get

from receiver.admin import chart
from receiver.admin.requests import AdminRequest


@get("/")
async def overview(request: AdminRequest) -> Response[str]:
    context, ledger = request.context, request.ledger
    span_name = request.query.text("span", "|".join(chart.SPANS)) or "1h"
    span = chart.SPANS[span_name]
    traffic = await ledger.reports.traffic(steps=span.steps, minutes=span.minutes)
    return await request.page(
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
async def agents(request: AdminRequest) -> Response[str]:
    context = request.context
    statuses = {agent.source: agent for agent in await context.agent_statuses()}
    return await request.page("agents.html", sources=context.settings.sources, statuses=statuses)


ROUTES = [overview, agents]
