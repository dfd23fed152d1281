"""`guarded.py SCRIPT PORT` runs an agent with the guard around the app that it gives to uvicorn."""

import runpy
import sys

import uvicorn

from receiver.guard import Guard

run = uvicorn.run
uvicorn.run = lambda app, **options: run(Guard(app), **options)
del sys.argv[0]
runpy.run_path(sys.argv[0])
