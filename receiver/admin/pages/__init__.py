"""The dashboard's routes, in one module for each kind of row."""

from receiver.admin.pages import overview, refused, runs, sends, tasks

ROUTES = [*overview.ROUTES, *sends.ROUTES, *tasks.ROUTES, *runs.ROUTES, *refused.ROUTES]
