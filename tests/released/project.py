"""A user's project on a copy of the released ledger, and the questions that are put to it.

The script that makes the fixture asks the released code, and the tests ask the present code.
"""

import base64
import json
import shutil
import subprocess
from collections import defaultdict
from datetime import UTC, datetime

from standardwebhooks import Webhook

from tests.postgres import find_programs
from tests.server.forked import Forked, forked_cli
from tests.support import DATA, TOKEN, Sidecar, cli, eventually

FIXTURES = DATA / "released"
LATEST = FIXTURES / "0.2"
SIGNING_SECRET = "whsec_" + base64.b64encode(b"the signing secret of these tests").decode()

# Nothing is pruned, however long ago the fixture was written.
SETTINGS = f"""
keep_payloads = "36500d"
keep_keys = "36500d"
send_wait = 0
signature_tolerance = "36500d"

[sources.default]
tokens = ["{TOKEN}"]

[sources.shop]
tokens = ["{TOKEN}"]

[sources.retrying]
tokens = ["{TOKEN}"]
repeated_chunks = "collapse"

[sources.signed]
signing_secrets = ["{SIGNING_SECRET}"]

[sources.billing]
tokens = ["{TOKEN}"]
agent = "AGENT_URL"
"""

HANDLERS = """
import json

from receiver import Receiver

app = Receiver(schema="CREATE TABLE IF NOT EXISTS refunds (task TEXT)")


def register(name, decorator, fails_for=None, **options):
    async def handler(update, task, run):
        call = {
            "update": update.to_dict(),
            "ref": task and task.ref,
            "attempt": run.attempt,
            "key": run.key,
        }
        with open("calls.jsonl", "a") as calls:
            calls.write(json.dumps([f"{name} on {update.task_id!a}", call]) + "\\n")
        if fails_for and update.task_id.startswith(fails_for):
            raise ValueError("still broken")

    decorator(name=name, backoff=0.001, **options)(handler)


def completed(**options):
    return app.on_status("completed", **options)


register("every", app.on_update)
register("ended", completed)
register("refund", completed, fails_for="broken", source="shop", max_attempts=4)
register("charge", completed, source="shop", at_most_once=True)
register("notify", completed, source="shop")
app.on_failure(name="reported")(lambda: None)
app.on_overdue(name="late")(lambda: None)
"""

SENDS = {  # by key
    "answered": {"text": "asked", "ref": "order-1", "context_id": "c1", "metadata": {"n": 1}},
    "without-task": {"text": "chat"},
    "lost": {"text": "lost", "ref": "order-2"},
    "refused": {"text": "refused", "ref": "order-3"},
    # From 0.2 on:
    "labelled": {"text": "labelled", "ref": "order-4", "topic": "refunds", "deadline": 1},
    "invalid": {"text": "invalid"},
    "lost-then-refused": {"text": "lost-then-refused"},
}


def restore_sqlite(folder, fixture=LATEST):
    return str(shutil.copy(fixture / "ledger.sqlite3", folder / "receiver.db"))


def restore_postgresql(url, fixture=LATEST, *, used=True):
    """With `used`, the old version has written to it since, so it is no restored copy."""
    command = [find_programs() / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", url]
    dump = (fixture / "ledger.postgresql.sql").read_bytes()
    script = b"BEGIN;\n%b\nCOMMIT;" % dump
    if used:
        script += b"UPDATE a2a_receiver.ledger_counts SET value = value;"
    subprocess.run(command, input=script, stdout=subprocess.DEVNULL, check=True)
    return url


class Project:
    def __init__(self, folder, ledger, agent, *, env=None):
        self.folder, self.ledger, self.agent = folder, ledger, agent
        self.env = {"RECEIVER_LEDGER": ledger, "RECEIVER_TOKEN": None} | (env or {})
        # A fork would have the present code.
        self._serve, self._cli = (
            (Sidecar, cli) if "PYTHONPATH" in self.env else (Forked, forked_cli)
        )
        (folder / "receiver.toml").write_text(SETTINGS.replace("AGENT_URL", agent.url))
        (folder / "handlers.py").write_text(HANDLERS)

    def app(self):
        """A `Receiver` without handlers, as in a script that only calls agents."""
        from receiver import Receiver  # only now: the fixture's script chooses the version

        return Receiver(ledger=self.ledger, config=self.folder / "receiver.toml")

    def sidecar(self):
        return self._serve(self.folder, handlers=None, env=self.env)

    def output(self, *args, check=True, **options):
        done = self._cli(*args, cwd=self.folder, env=self.env, **options)
        assert done.returncode in ((0,) if check else (0, 1)), done.stderr
        return done.stdout

    def json(self, *args, **options):
        flag = [] if args[0] == "push-config" else ["--json"]
        return json.loads(self.output(*args, *flag, **options))

    def calls(self):
        """What the handlers were given, in order, for each handler and task."""
        calls, path = defaultdict(list), self.folder / "calls.jsonl"
        for line in path.read_text().splitlines() if path.exists() else []:
            name, call = json.loads(line)
            calls[name].append(call)
        return dict(calls)

    async def tasks(self, names):
        """The assembled tasks for some pairs of source and task id."""
        async with self.app().running(dispatch=False) as app:
            tasks = [await app.get_task(task_id, source=source) for source, task_id in names]
        return {
            f"{task.id!a} of {task.source}": task.to_dict() | {"ref": task.ref}
            for task in tasks
            if task
        }

    def reports(self):
        """What the commands that read the ledger print."""
        status = self.json("status")
        del status["oldest_due_age"]  # it grows with the clock
        shown = ("mid-stream", "broken-postponed", "gone", "pruned")
        return {
            "status": status,
            "tasks": self.json("tasks"),
            "runs": {run.pop("id"): run for run in self.json("runs")},
            "refused": self.json("refused"),
            "export": [json.loads(line) for line in self.output("export").splitlines()],
            "show": {task_id: self.json("show", task_id) for task_id in shown},
        }


def push(sidecar, delivery, tokens):
    """Post one delivery, and return the answer's status and the update that it names."""
    headers = {"Idempotency-Key": delivery["key"]} if delivery["key"] else {}
    if webhook_id := delivery.get("webhook-id"):
        now = datetime.now(UTC)
        headers |= {
            "webhook-id": webhook_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(SIGNING_SECRET).sign(webhook_id, now, delivery["body"]),
        }
    answer = sidecar.push(
        delivery["body"].encode(),
        source=delivery["source"],
        token=tokens.get(delivery["token"], TOKEN),
        headers=headers,
    )
    return [answer.status_code, answer.json().get("update")]


def wait_for_runs(sidecar):
    """Wait until no run is pending, running or retrying."""
    metrics = f"{sidecar.admin_url}/metrics"
    eventually(lambda: "\nreceiver_backlog_runs 0.0\n" in sidecar.http.get(metrics).text, 80)


async def send(app, key, **changes):
    arguments = SENDS[key] | changes
    return summary(await app.send(arguments.pop("text"), key=key, source="billing", **arguments))


def summary(sent):
    return [sent.task_id, sent.context_id, sent.message and sent.message.to_dict()]


def differences(old, new, path=""):
    """Where `new` lacks or changes something of `old`. An object may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}/{key}: missing" for key in old if key not in new]
        for key in old:
            found += differences(old[key], new[key], f"{path}/{key}") if key in new else []
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [each for n, pair in pairs for each in differences(*pair, f"{path}/{n}")]
    return [] if old == new else [f"{path}: was {old!r}, is {new!r}"]
