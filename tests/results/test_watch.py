"""`receiver watch` and `receiver send --wait`, as real commands."""

import json
import re

from receiver import Receiver
from tests.cli.project import NOTE_ENDINGS
from tests.support import artifact, status


def test_send_and_wait_needs_only_the_agents_url(project, running_agent):
    done = project.run("send", "Hello", "--key", "k", "--wait", "--agent", running_agent.url)
    assert done.stdout == "You said: Hello\n"
    assert "completed" in done.stderr
    [task_id] = re.findall(r"(?m)^task +(\S+)$", done.stderr)
    assert project.run("watch", task_id).stdout == done.stdout


async def test_send_stops_at_a_question_and_watch_follows_to_the_end(project, agent):
    stopped = project.run("send", "A refund, please", "--key", "k", "--wait", "--json", code=1)
    assert "What is the reason" in stopped.stderr
    asked = json.loads(stopped.stdout)

    watching = project.start("watch", asked["task_id"])
    assert any(b"Waiting for" in line for line in watching.stderr)
    app = Receiver(ledger=project.folder / "receiver.db", config=project.folder / "receiver.toml")
    await app.reply(asked["task_id"], "Broken", key="r", question=asked["question"])
    answer, _ = watching.communicate(timeout=60)
    assert (watching.returncode, json.loads(answer)) == (0, {"cents": 4200, "reason": "Broken"})


def test_watch_gives_the_answer_as_text_and_the_ending_as_its_exit_code(project):
    project.handlers(NOTE_ENDINGS)
    project.write("receiver.toml", "[sources.billing]")
    text = "one\r\n\ttwo\x1b[2J\rthree\n"
    payloads = [artifact(text=text), status(), status("t2", "failed", text="No funds\x07")]
    project.replay(*payloads, args=["--source", "billing"])

    done = project.run("watch", "t1")
    assert done.stdout == "one\r\n\ttwo\\x1b[2J\\rthree\n"
    assert "\x1b" not in done.stderr
    failed = project.run("watch", "t2", code=1)
    assert failed.stdout == "No funds\\x07\n"
    assert failed.stderr.endswith("The task ended as failed.\n")
    assert "it is in billing" in project.run("watch", "t1", "--source", "default", code=1).stderr
    assert "no task 't3'" in project.run("watch", "t3", code=1).stderr


def test_watch_stops_when_the_agent_does_not_know_the_task(project, agent):
    project.handlers(NOTE_ENDINGS)
    project.replay(status("lost", "working"))
    project.env["RECEIVER_RECONCILE_AFTER"] = "0.2s"  # for so long, pushes might still know it
    assert "does not know the task" in project.run("watch", "lost", code=1).stderr
