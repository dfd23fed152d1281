"""Each source's agent: how it is reached, how its updates come, and whether calls to it work."""

from litestar import Response, get

from receiver.admin.requests import AnyRequest, context_of, page


@get("/agents")
async def agents(request: AnyRequest) -> Response[str]:
    context = context_of(request)
    statuses = {agent.source: agent for agent in await context.agent_statuses()}
    return page(request, "agents.html", sources=context.settings.sources, statuses=statuses)


ROUTES = [agents]
