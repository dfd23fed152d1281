"""A receiver with a few handlers, and a client that uses its dashboard as a browser would."""

import html
import re
from contextlib import asynccontextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from receiver import AgentError, Receiver, Reject
from receiver.admin import create_app
from receiver.ledger.tasks.labels import TaskLabels
from receiver.settings import Settings, Source
from tests.admin.agent import MARKUP
from tests.support import encode

ORIGIN = "http://127.0.0.1:8081"
AS_BROWSER = {"Accept": "text/html", "Origin": ORIGIN}


class Page:
    def __init__(self, answer):
        self.url, self.html = answer.url, answer.text
        self.words = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.html)).split())

    def __repr__(self):
        return f"{self.url}: {self.words}"

    def links(self, text):
        """The addresses of the links whose text starts with this pattern."""
        found = re.findall(rf'href="([^"]*)">{text}', self.html)
        return [self.url.join(html.unescape(address)) for address in found]


class Admin(httpx.AsyncClient):
    """A client of the admin app, beside the components that the app shows."""

    def __init__(self, components):
        self.components = components
        self.ledger = components.ledger
        self.context = components.admin_context()
        super().__init__(transport=httpx.ASGITransport(create_app(self.context)), base_url=ORIGIN)

    async def push(self, *payloads, source="default", ref=None, **options):
        options.setdefault("labels", TaskLabels(ref=ref))
        for payload in payloads:
            await self.components.intake.receive(encode(payload), source=source, **options)
        await self.drain()

    async def drain(self):
        await self.components.dispatcher.drain()

    async def page(self, address, **query):
        answer = await self.get(address, params=query or None, headers=AS_BROWSER)
        assert answer.status_code == 200, answer.text
        return Page(answer)

    async def submit(self, address, **form):
        """Post a form, and return the page that it leads to."""
        answer = await self.post(address, data=form, headers=AS_BROWSER, follow_redirects=True)
        assert answer.status_code == 200, answer.text
        return Page(answer)

    async def confirm(self, page):
        """Press the button of a confirmation page."""
        [(action, inputs)] = re.findall(r'(?s)method="post" action="([^"]*)"(.*?)</form', page.html)
        fields = re.findall(r'name="(\w+)" value="([^"]*)"', inputs)
        form = {name: html.unescape(value) for name, value in fields}
        return await self.submit(page.url.join(action), **form)

    async def states(self):
        return {run.task_id: run.state for run in (await self.ledger.reports.runs()).items}

    async def run_id(self, task_id):
        [run] = (await self.ledger.reports.runs(task_id=task_id)).items
        return run.id

    async def fail_to_send(self, agent, http_status, key, **options):
        agent.status = http_status
        with pytest.raises(AgentError):
            await self.app.send(f"Refund {key} {MARKUP}", key=key, **options)
        agent.status = None

    async def metrics(self):
        return samples(await self.get("/metrics"))


def samples(answer):
    """Each sample's value by its name and its labels' values, in the order of their names."""
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }


def shop(payments=None):
    """An app whose handlers fail on cue.

    `refund` fails once for a task whose id starts with "bad", always for "worse", and rejects "no".
    `pay` runs at most once for a canceled task: it adds the id to `payments`, and then fails.
    """
    app = Receiver(name="shop")

    @app.on_status("completed", max_attempts=1)
    async def refund(update, run):
        task_id = update.task_id
        if task_id.startswith("worse") or (task_id.startswith("bad") and run.attempt == 1):
            raise ConnectionError(f"the bank hung up on {task_id}")
        if task_id.startswith("no"):
            raise Reject("over the limit")

    @app.on_status("canceled", at_most_once=True)
    async def pay(update):
        payments.append(update.task_id)
        raise Reject("no receipt") if update.task_id.startswith("no") else TimeoutError("no answer")

    @app.on_message(max_attempts=1)
    async def listen(update):
        raise ValueError(update.text)

    return app


def with_agent(agent):
    """Settings for `open_admin`."""
    sources = dict.fromkeys(("default", "other"), Source(agent=agent.url))
    return {"sources": sources, "send_wait": 0, "reconcile_hold": 0}


@asynccontextmanager
async def open_admin(ledger, app=None, *, dispatch=True, **settings):
    payments = []
    app = app or shop(payments)
    sources = {"default": Source(), "billing": Source(tokens=("billing-token",))}
    settings = Settings(**{"ledger": str(ledger), "sources": sources, "ending_grace": 0} | settings)
    async with app._open(settings, dispatch=dispatch) as components, Admin(components) as client:
        client.app, client.payments = app, payments
        yield client
