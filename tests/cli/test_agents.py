"""The commands that call agents, against an agent on the official SDK, with no sidecar running."""

import csv
import json
import sys

import click
import pytest

from receiver.cli.agents import _with_agent
from receiver.settings import Settings, Source
from tests.agents.support import FULL_TEXT, SdkAgent
from tests.support import eventually, free_port, status


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    with SdkAgent(sys.executable, "agent_1_0.py", tmp_path_factory.mktemp("agent")) as running:
        yield running


@pytest.fixture
def agent(sdk):
    sdk.steer(reset=True)
    return sdk


def configure(project, url):
    project.handlers()
    project.write("receiver.toml", f"port = {free_port()}\nsources.default.agent = '{url}'")


def test_reconcile_finds_the_ending_of_a_sent_task_and_runs_its_handler(either, agent):
    configure(either, agent.url)
    task_id = either.json("send", "wait", "--key", "k")["task_id"]
    assert task_id in either.run("send", "wait", "--key", "k").stdout
    assert "key" in either.run("send", "other", "--key", "k", code=1).stderr
    agent.steer(open_gate=True)
    eventually(lambda: "completed" in str(agent.state(task_id)).lower())

    assert f"succeeded    ended on {task_id}" in either.run("reconcile").stdout
    assert either.json("reconcile")["tasks"] == 0
    assert either.notes == [task_id]
    chat = either.run("send", "chat", "--key", "other")
    assert ("Message  Hello." in chat.stdout, chat.stderr) == (True, "")


def test_a_file_of_prompts_is_sent_once_and_its_results_come_in_its_order(project, agent):
    configure(project, agent.url)
    project.write("prompts.txt", 'echo café, "two"\n\nchat\nchat\n')
    for _ in range(2):
        sent = project.run("send", "--batch", "b", "--from", "prompts.txt", "--wait")
        assert (sent.stdout, "3/3" in sent.stderr) == ("b: 3 items, 3 completed\n", True)
    assert len(agent.steer()["tasks"]) == 3

    lines = map(json.loads, project.run("results", "b").stdout.splitlines())
    rows = csv.DictReader(project.run("results", "b", "--csv").stdout.splitlines())
    for results in (lines, rows):
        assert [(each["ref"], each["state"], each["text"]) for each in results] == [
            ("1", "completed", 'echo café, "two"'),
            ("2", "completed", "Hello."),
            ("3", "completed", "Hello."),
        ]

    agent.steer(faults={verb: ["lack"] * 8 for verb in ("send", "stream")})
    failed = project.run("send", "--batch", "c", "--from", "-", "--wait", input="go", code=1)
    assert failed.stdout == "c: 1 item, 1 refused\n"
    assert "501" in project.run("results", "c").stdout


def test_an_agent_that_is_not_there_is_a_failure(project):
    project.handlers()
    assert "agent" in project.run("send", "go", "--key", "k", code=2).stderr
    configure(project, f"http://127.0.0.1:{free_port()}/")
    project.replay(status(state="working"))
    assert "Traceback" not in project.run("send", "go", "--key", "k", code=1).stderr
    assert project.json("reconcile", code=1)["failed"] == 1


def test_push_config_says_which_sidecar_will_accept_its_token(project):
    assert "RECEIVER_TOKEN" in project.run("push-config").stderr
    assert project.run("push-config", env={"RECEIVER_TOKEN": "given"}).stderr == ""
    assert str(project.folder / "receiver.db") in project.run("push-config", "--one-task").stderr


def test_send_waits_for_an_agent_that_is_in_no_settings_file(project, agent):
    agent.offer("streaming", "pushNotifications")
    done = project.run("send", "go", "--agent", agent.url, "--wait")

    assert done.stdout == f"{FULL_TEXT}\n"
    assert "completed" in done.stderr
    assert "ush" not in str(agent.calls("send"))
    assert "question" in project.run("send", "ask", "--agent", agent.url, "--wait", code=1).stderr


def test_another_agent_gets_none_of_the_configured_credentials():
    source = Source(agent="http://127.0.0.1:1/", agent_headers={"Authorization": "s3cret"})
    settings = Settings(sources={"default": Source(), "billing": source})

    assert _with_agent(settings, "default", "http://127.0.0.1:1") == ("billing", settings)
    name, changed = _with_agent(settings, "default", "http://127.0.0.1:2")
    assert changed.source(name) == Source(agent="http://127.0.0.1:2")
    with pytest.raises(click.UsageError):
        _with_agent(settings, "billing", "http://127.0.0.1:2")


def test_track_adopts_a_task_with_its_labels(project, agent):
    task_id = project.json(
        "send", "go", "--key", "k", "--agent", agent.url, "--ledger", "other.db"
    )["task_id"]
    configure(project, agent.url)
    task = project.json(
        "track", task_id, "--ref", "order-1", "--topic", "t", "--deadline", "1h", "--wait"
    )

    assert (task["ref"], task["topic"], task["text"]) == ("order-1", "t", FULL_TEXT)
    assert "period" in project.run("track", task_id, "--deadline", "soon", code=2).stderr


def test_agents_shows_how_each_is_reached_and_fails_if_one_is_not(project, agent):
    agent.offer("streaming", binding="HTTP+JSON")
    down = f"http://127.0.0.1:{free_port()}/"
    project.write(
        "receiver.toml", f"sources.up.agent = '{agent.url}'\nsources.down.agent = '{down}'"
    )

    found = {each["source"]: each for each in project.json("agents", code=1)}
    assert [found["up"][name] for name in ("binding", "version", "updates", "error")] == [
        "HTTP+JSON",
        "1.0",
        "stream",
        None,
    ]
    assert "cannot be reached" in found["down"]["error"]
    assert "Updates   stream" in project.run("agents", "--source", "up").stdout
    assert "cannot be reached" in project.run("status").stdout
    assert not agent.tasks
