"""Accounts from end to end, with the example of the how-to and an agent that checks each key."""

import sqlite3
import sys
import time
from contextlib import closing

import pytest

from tests.client.odd_agents import Agent, Refusal
from tests.client.support import app_for
from tests.docs.pages import examples
from tests.support import ROOT, until

[KEYS, _] = examples(ROOT / "docs" / "how-to" / "use-your-customers-keys.md", "py")


class ChecksKeys(Agent):
    """Shows a task only to the key that made it, and its card only to those with a key."""

    def __init__(self):
        super().__init__()
        self.owners, self.strays = {}, []

    def http(self, method, path, body):
        self.request.key = self.request.headers["X-Api-Key"]
        if self.request.key is None:
            self.strays.append(body)
            return 401, {}
        return super().http(method, path, body)

    def call(self, method, params):
        if self.owners.get(params.get("id"), self.request.key) != self.request.key:
            self.strays.append(params)
            raise Refusal(-32001, "Task not found")
        return super().call(method, params)

    def begin(self):
        task_id = f"task-{self.request.key[-4:]}"
        self.tasks[task_id] = time.monotonic() + self.seconds
        self.owners[task_id] = self.request.key
        return task_id


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("echo s3cret-printed; echo s3cret-printed >&2; exit 1", "status 1"),
        ("echo s3cret-printed", "did not print"),
        ("while [ -e broken ]; do sleep 0.02; done; exit 1", "status 1"),
    ],
)
async def test_an_account_whose_command_fails_loses_no_send_and_holds_back_no_other(
    tmp_path, capfd, caplog, fault, words
):
    caplog.set_level("DEBUG")
    (tmp_path / "keys.py").write_text(KEYS)
    (tmp_path / "keys.sh").write_text(
        f'if [ "$RECEIVER_ACCOUNT" = acme -a -e broken ]; then touch ran; {fault}; exit; fi\n'
        f"exec '{sys.executable}' -S keys.py"
    )
    (tmp_path / "broken").touch()
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop, shop:
        shop.execute("CREATE TABLE customers (name, agent_key)")
        shop.execute(
            "INSERT INTO customers VALUES ('acme', 's3cret-acme'), ('bolt', 's3cret-bolt')"
        )

    ended = {}
    with ChecksKeys() as agent:
        app = app_for(tmp_path, agent.url, 'agent_credentials = ["sh", "keys.sh"]')

        @app.on_status("completed")
        async def note(task):
            ended[task.account] = task.id

        async with app.running():
            await app.enqueue("go", key="1", account="acme")
            await until((tmp_path / "ran").exists)
            await app.enqueue("go", key="2", account="bolt")
            await until(lambda: "bolt" in ended)
            (tmp_path / "broken").unlink()
            await until(lambda: "acme" in ended)

    assert ended == {"acme": "task-acme", "bolt": "task-bolt"}
    assert (agent.started, agent.strays) == (2, [])
    logged = f"{capfd.readouterr()} {caplog.text}"
    assert words in logged
    assert "s3cret" not in logged
    assert not [
        file for file in tmp_path.glob("r.db*") if file.is_file() and b"s3cret" in file.read_bytes()
    ]


def test_receiver_agents_checks_with_an_accounts_key(project):
    script = """test "$RECEIVER_ACCOUNT" = acme && echo '{"headers": {"X-Api-Key": "abc"}}'"""
    (project.folder / "keys.sh").write_text(script)
    with ChecksKeys() as agent:
        settings = (
            f'[sources.default]\nagent = "{agent.url}"\nagent_credentials = ["sh", "keys.sh"]'
        )
        (project.folder / "receiver.toml").write_text(settings)
        assert project.json("agents", "--account", "acme")[0]["name"] == "scripted"
        assert "run without an account, ended with status 1" in project.run("agents", code=1).stdout
