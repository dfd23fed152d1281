"""A user's folder, in which the real command is run."""

import json
import subprocess
import sys
import textwrap
from contextlib import ExitStack

from tests.server.forked import forked_cli
from tests.support import cli, environment

PRELUDE = """
import asyncio, json, os, time
from receiver import Receiver, Reject

app = Receiver()

def note(line):
    with open("notes", "a") as file:
        print(line, file=file)
"""
NOTE_ENDINGS = """
@app.on_status("completed")
async def ended(update):
    note(update.task_id)
"""


def module(handlers):
    return PRELUDE + textwrap.dedent(handlers)


class Project(ExitStack):
    def __init__(self, folder, **env):
        super().__init__()
        self.folder = folder
        self.env = env

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def handlers(self, text=NOTE_ENDINGS):
        self.write("handlers.py", module(text))

    def payloads(self, *payloads, name="in.jsonl"):
        self.write(name, "".join(json.dumps(payload) + "\n" for payload in payloads))
        return name

    def run(self, *args, code=0, env=None, fresh=False, **options):
        """`fresh` starts a new interpreter, for a test of how the program starts or exits."""
        env = self.env | (env or {})
        is_fresh = fresh or any(name.startswith("PYTHON") for name in env)
        done = (cli if is_fresh else forked_cli)(*args, cwd=self.folder, env=env, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def replay(self, *payloads, args=(), code=0):
        return self.json("replay", self.payloads(*payloads), *args, code=code)

    def runs(self):
        return {state: n for state, n in self.json("status")["runs"].items() if n}

    def start(self, *args, **streams):
        """A command left running. It is killed at the end, if need be."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-m", "receiver", *map(str, args)]
        process = subprocess.Popen(
            command, cwd=self.folder, env=environment(self.env), **pipes | streams
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    @property
    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []


def totals(accepted=0, duplicates=0, refused=0):
    deliveries = accepted + duplicates + refused
    return {
        "deliveries": deliveries,
        "accepted": accepted,
        "duplicates": duplicates,
        "refused": refused,
    }
