"""`send` and `reconcile`, against an agent on the official SDK, with no sidecar running."""

import sys

import pytest

from tests.agents.support import SdkAgent
from tests.support import eventually, free_port, status


@pytest.fixture
def agent(tmp_path):
    with SdkAgent(sys.executable, "agent_1_0.py", tmp_path) as running:
        yield running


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
    assert "Message  Hello." in either.run("send", "chat", "--key", "other").stdout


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
