"""Finding the app, its settings and its ledger, and what is said when one is wrong."""

import importlib.metadata
import re

import pytest

from receiver.cli import receiver
from receiver.cli.output import ledger_name
from tests.support import ROOT, status

LOOKING = ["status", "tasks", "show t1", "runs", "refused", "export", "prune", "backup b.db"]


def test_version(project):
    assert importlib.metadata.version("a2a-receiver") in project.run("--version").stdout


def test_every_command_and_option_is_documented():
    manual = (ROOT / "docs" / "commands.md").read_text()
    for name, command in receiver.commands.items():
        assert f"`{name}" in manual
        for option in (text for parameter in command.params for text in parameter.opts):
            assert not option.startswith("--") or option in manual, (name, option)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def broken(:", r"SyntaxError.*handlers.py:1"),
        ("\nimport no_such_module", r"no_such_module.*handlers.py:2"),
        ("import json\njson.loads('')", r"JSONDecodeError.*handlers.py:2"),
        ("raise SystemExit(0)", r"SystemExit"),
        ("", r"handlers:app does not exist"),
        ("app = 3", r"not a Receiver"),
        (
            "import receiver\napp = receiver.Receiver()\n@app.on_status('done')\ndef f(): ...",
            r"'done'.*handlers.py:3",
        ),
    ],
)
def test_a_bad_handlers_module_gets_one_line_and_exit_2(project, source, message):
    project.write("handlers.py", source)
    for call in (["serve"], ["replay", "-"]):
        [line] = project.run(*call, code=2).stderr.splitlines()
        assert re.search(message, line)


@pytest.mark.parametrize(
    ("toml", "message"), [("prot = 1", "Did you mean 'port'"), ("port = ", "line 1")]
)
def test_bad_settings_get_one_line_and_exit_2(project, toml, message):
    project.handlers()
    project.write("receiver.toml", toml + "\n")
    for command in ("serve", "status"):
        [line] = project.run(command, code=2).stderr.splitlines()
        assert "receiver.toml" in line
        assert message in line


def test_a_file_that_is_no_ledger_is_left_alone(project):
    project.handlers()
    project.write("receiver.db", "my notes\n" * 100)
    assert "receiver.db" in project.run("replay", "-", code=2).stderr
    assert (project.folder / "receiver.db").read_text() == "my notes\n" * 100


def test_the_apps_own_ledger_counts_for_every_command(project):
    project.write("shop/hooks.py", "import receiver\nhooks = receiver.Receiver(ledger='shop.db')")
    project.replay(status(), args=["--app", "shop.hooks:hooks"])
    assert project.json("status", "--app", "shop/hooks.py:hooks")["tasks"] == 1
    assert len(project.json("tasks", env={"RECEIVER_APP": "shop.hooks:hooks"})) == 1
    assert not (project.folder / "receiver.db").exists()
    assert "shop.nothing" in project.run("status", "--app", "shop.nothing", code=2).stderr


def test_looking_needs_neither_handlers_nor_secrets(project):
    project.handlers()
    project.replay(status())
    (project.folder / "handlers.py").unlink()
    project.write(
        "receiver.toml",
        """
        sources.billing.tokens = ["env:UNSET_TOKEN"]
        forward.orders = { url = "http://127.0.0.1:1/", headers.Authorization = "env:UNSET_AUTH" }
        """,
    )
    for call in LOOKING:
        project.run(*call.split())


def test_looking_creates_no_ledger(project):
    for call in [*LOOKING, "retry --task t1", "migrate --to postgresql://127.0.0.1:1/x"]:
        assert "no ledger" in project.run(*call.split(), code=2).stderr
    assert list(project.folder.iterdir()) == []


def test_looking_creates_no_ledger_in_postgresql(project, postgres, postgres_url):
    assert "no ledger" in project.run("status", "--ledger", postgres_url, code=2).stderr
    assert postgres.sql(postgres_url, "SELECT count(*) FROM pg_stat_user_tables") == ["0"]


def test_receiving_needs_a_module_or_a_forward(project):
    for call in (["serve"], ["replay", "-"]):
        assert "receiver init" in project.run(*call, code=2).stderr
    project.write("receiver.toml", "[forward.orders]\nurl = 'http://127.0.0.1:1/'")
    assert project.json("replay", "-")["deliveries"] == 0


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:secret@db:5/hooks",
        "postgresql://db:5/hooks?password=secret",
        "postgresql://db:5/hooks?password=se@cret",
    ],
)
def test_a_ledgers_name_has_no_password(url):
    assert ledger_name(url) == "postgresql://db:5/hooks"


def test_a_handlers_folder_that_is_no_package_is_not_passed_over(project):
    project.write("handlers/main.py", "import receiver\napp = receiver.Receiver()")
    project.write("receiver.toml", "[forward.orders]\nurl = 'http://127.0.0.1:1/'")
    assert "no __init__.py" in project.run("replay", "-", code=2).stderr
    project.run("replay", "-", "--app", "handlers/main.py:app")
