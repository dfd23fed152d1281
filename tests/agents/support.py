"""An SDK agent as a process, and a sidecar that is set up to talk to it."""

import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from receiver import Receiver
from receiver.settings import load_settings
from tests.server.forked import Forked
from tests.support import ROOT, until

OLD_SDK = ROOT / ".venv-a2a03" / "bin" / "python"
FULL_TEXT = "Well, hahaha!"

HANDLERS = """
import json

from receiver import Receiver

app = Receiver()


def note(name, value):
    with open(name, "a") as file:
        print(json.dumps(value), file=file)


@app.on_status("completed", "failed", "canceled")
async def ended(task):
    note("ended", [task.state, task.ref, [artifact.text for artifact in task.artifacts]])
"""


class SdkAgent:
    protocol = "1.0"
    has_card = False

    def __init__(self, python, program, folder):
        log = folder / "agent.log"
        with log.open("w") as errors:
            command = [python, Path(__file__).with_name(program)]
            self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        port = self._process.stdout.readline()
        assert port, log.read_text()
        self.url = f"http://127.0.0.1:{int(port)}/"
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()
        with self._process:
            self._process.kill()

    def steer(self, **order):
        """See `Front.steer` in script.py."""
        self.has_card = "card" in order or (self.has_card and "reset" not in order)
        return self._http.post("/steer", json=order).json()

    def offer(self, *capabilities, binding="JSONRPC", **fields):
        """Serve a card. `capabilities` are "streaming" and "pushNotifications"."""
        url = self.url + "rest" if binding == "HTTP+JSON" else self.url
        if self.protocol == "0.3":
            card = {"url": url, "preferredTransport": binding, "protocolVersion": "0.3.0"}
        else:
            interface = {"url": url, "protocolBinding": binding, "protocolVersion": "1.0"}
            card = {"supportedInterfaces": [interface | fields]}
        self.steer(card=card | {"name": "Test", "capabilities": dict.fromkeys(capabilities, True)})

    @property
    def streams(self):
        """How many streams are open and have sent an event."""
        return self.steer()["streams"]

    @property
    def tasks(self):
        """For each task id, the texts that its executor was given."""
        return self.steer()["tasks"]

    def calls(self, verb):
        return [call["params"] for call in self.steer()["calls"] if call["verb"] == verb]

    def state(self, task_id):
        return self.steer(look=task_id)["state"]


class Shop:
    """A sidecar, and a second Receiver in the test's own process that does not dispatch."""

    def __init__(self, folder, ledger, agent):
        self._folder, self._ledger, self._agent = folder, ledger, agent
        self.sidecar = self.app = self.components = None

    @asynccontextmanager
    async def open(self, handlers="", *, serve=True, source="", **settings):
        toml = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        toml += f'[sources.default]\nagent = "{self._agent.url}"\n'
        toml += source or f'agent_protocol = "{self._agent.protocol}"\n' * (
            not self._agent.has_card
        )
        self.sidecar = Forked(self._folder, HANDLERS + handlers, toml=toml, ledger=self._ledger)
        environ = {name: str(value) for name, value in self.sidecar.env.items()}
        loaded = load_settings(config=self._folder / "receiver.toml", environ=environ)
        if serve:
            self.sidecar.start()
        self.app = Receiver()
        async with self.app._open(loaded) as self.components:
            yield self.app

    def close(self):
        if self.sidecar:
            self.sidecar.close()

    def notes(self, name):
        return [json.loads(line) for line in self.sidecar.lines(name)]

    async def reaches(self, task_id, state, text=None):
        async def reached():
            task = await self.app.get_task(task_id)
            return task and task.state == state and text in (None, task.status.text)

        await until(reached)

    async def settled_notes(self, name):
        """The notes once there are some, and no run is left that could add to them."""

        async def settled():
            runs = (await self.summary()).runs
            return not runs["pending"] + runs["running"] + runs["retrying"]

        await until(lambda: self.notes(name))
        await until(settled)
        return self.notes(name)

    async def summary(self):
        return await self.components.ledger.reports.summary()

    async def updates(self, task_id):
        """All updates of a task, once it has ended."""
        return [update async for update in self.app.updates(task_id)]

    async def has_text(self, task_id, text):
        async def has():
            return [each.text for each in (await self.app.get_task(task_id)).artifacts] == [text]

        await until(has)

    def has_had_a_push(self):
        return self.sidecar.events("delivery.accepted") or self.sidecar.events("delivery.duplicate")

    async def agent_status(self):
        [status] = await self.components.ledger.following.agents()
        return status
