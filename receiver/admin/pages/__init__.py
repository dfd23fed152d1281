"""The dashboard's routes, in one module for each tab."""

from receiver.admin.pages import agents, handlers, overview, refused, runs, task, tasks

ROUTES = [
    *overview.ROUTES,
    *tasks.ROUTES,
    *task.ROUTES,
    *runs.ROUTES,
    *handlers.ROUTES,
    *agents.ROUTES,
    *refused.ROUTES,
]
