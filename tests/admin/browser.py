"""A real browser, and a dashboard on a real socket whose receiver the test can reach."""

import shutil
from contextlib import asynccontextmanager, contextmanager

from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from receiver.admin import create_app
from receiver.server.http.listener import bind, listening
from tests.admin.client import open_admin
from tests.ports import free_port
from tests.support import unavailable

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        unavailable("there is no chromium on PATH")
    with sync_playwright() as driver:
        expect.set_options(timeout=30_000)
        browser = driver.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


class Site:
    """The dashboard at `url`. Its receiver runs in another thread, which `call` reaches."""

    def __init__(self, portal, admin, prefix):
        self.call, self.admin, self._portal = portal.call, admin, portal
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}{prefix}"
        if prefix:
            self.asgi = FastAPI()
            self.asgi.mount(prefix, admin.app.unguarded_dashboard)
        else:
            self.asgi = create_app(admin.context)
        self._listener = None

    def start(self):
        self._listener = self._portal.wrap_async_context_manager(self._listen())
        self._listener.__enter__()

    def stop(self):
        listener, self._listener = self._listener, None
        if listener:
            listener.__exit__(None, None, None)

    @asynccontextmanager
    async def _listen(self):
        with bind("127.0.0.1", self._port, flag="--") as socket:
            async with listening(self.asgi, socket, self.admin.context.settings):
                yield

    def push(self, *payloads, **options):
        self.call(lambda: self.admin.push(*payloads, **options))

    def states(self):
        self.call(self.admin.drain)
        return self.call(self.admin.states)


@contextmanager
def open_site(ledger, prefix="", **options):
    """With a `prefix`, the dashboard is mounted in FastAPI. Else it is the admin listener."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(open_admin(ledger, **options)) as admin,
    ):
        site = Site(portal, admin, prefix)
        site.start()
        try:
            yield site
        finally:
            site.stop()
