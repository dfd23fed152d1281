"""The dashboard's routes, in one module for each kind of row."""

from receiver.admin.pages import batches, overview, refused, runs, sends, tasks

ROUTES = [
    route for each in (overview, sends, batches, tasks, runs, refused) for route in each.ROUTES
]
