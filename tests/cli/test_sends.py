"""Finding and settling failed sends and open questions from the shell."""

import sqlite3
from contextlib import closing

import pytest

from tests.admin.agent import MARKUP, serving
from tests.support import status


@pytest.fixture
def agent(tmp_path):
    with serving() as started:
        sources = "".join(
            f'[sources.{name}]\nagent = "{started.url}"\n' for name in ("default", "b")
        )
        (tmp_path / "receiver.toml").write_text(f"send_wait = 0\n{sources}")
        yield started


def states(project):
    return {send["key"]: send["state"] for send in project.json("sends")}


def ask_next(agent, task_id, question):
    """From now on the agent answers each message with this question."""
    usual = agent.answer
    agent.answer = lambda method, params: (
        agent.set_state(task_id, "input-required", {"text": question})
        if method == "SendMessage"
        else usual(method, params)
    )


def test_a_send_that_got_401_is_found_by_key_or_ref_with_its_reason(either, agent):
    agent.status = 401
    either.run("send", MARKUP, "--key", "refund-7", "--ref", "order-17", code=1)
    for search in ("refund-7", "ORDER-1"):
        [send] = either.json("sends", search, "--state", "refused")
        assert (send["key"], send["tries"], "401" in send["error"]) == ("refund-7", 1, True)
    assert "the key has expired" in either.run("sends").stdout
    shown = either.run("show", "refund-7").stdout
    assert r"Content   <img src=x onerror=alert(1)>\x1b[2J" in shown
    assert "the key has expired" in shown
    assert "1 send is refused" in either.run("status").stdout

    agent.status = None
    assert either.run("resend", "refund-7").stdout == "1 send queued.\n"
    task = either.json("send", MARKUP, "--key", "refund-7", "--ref", "order-17", "--wait")
    assert either.json("show", "refund-7")["task_id"] == task["task_id"]


def test_resend_and_discard_change_only_what_they_may(project, agent):
    for key, agent.status in {"a": 400, "b": 400, "lost": 504}.items():
        project.run("send", "hello", "--key", key, code=1)
    assert "no send 'typo'" in project.run("resend", "a", "typo", code=1).stderr
    assert "--force" in project.run("resend", "lost", code=1).stderr
    for call in (["resend"], ["resend", "--state", "unsure"], ["discard", "--send", "a", "b"]):
        project.run(*call, code=2)
    assert states(project) == {"a": "refused", "b": "refused", "lost": "unsure"}

    assert project.json("resend", "--state", "refused") == {"queued": 2, "skipped": []}
    assert project.json("discard", "--send", "a", "--send", "lost")["discarded"] == 2
    assert "--force" in project.run("resend", "lost", code=1).stderr
    project.run("resend", "lost", "--force")
    assert states(project) == {"a": "discarded", "b": "queued", "lost": "queued"}


def test_a_key_is_found_in_its_source_even_if_only_its_digest_is_stored(project, agent):
    for source in ("default", "b"):
        project.run("send", "hello", "--key", "k", "--source", source, "--queue")
    assert "Give the source" in project.run("discard", "--send", "k", code=2).stderr
    with closing(sqlite3.connect(project.folder / "receiver.db")) as ledger, ledger:
        ledger.execute("UPDATE ledger_sends SET name = NULL, source = '', request = NULL")
    [in_b, in_default] = project.json("sends", "k")
    project.run("discard", "--send", "k", "--source", "b")
    assert project.json("show", in_b["key"])["state"] == "discarded"
    assert project.json("show", in_default["key"])["state"] == "queued"
    assert agent.heard == []


def test_each_question_gets_one_answer(either, agent):
    either.run("send", "form", "--key", "k", "--source", "b")
    assert "1 task with an open question" in either.run("status").stdout
    assert [task["task_id"] for task in either.json("tasks", "--questions")] == ["t1"]
    assert either.run("tasks").stdout.splitlines()[0].endswith("Ref  Question")
    assert (
        r'{"approve": "<img src=x onerror=alert(1)>\u001b[2J"}' in either.run("show", "t1").stdout
    )
    first = either.json("reply", "t1", "ask again")["question"]
    late = either.run("reply", "t1", "ask again", "--question", first, code=1)
    assert "asks another question" in late.stderr

    agent.answer = lambda *_: agent.tasks["t1"]  # it is slow to withdraw the question
    for _ in range(2):
        assert (
            r"Spend $5? <img src=x onerror=alert(1)>\x1b" in either.run("reply", "t1", "y").stdout
        )
    assert "another answer" in either.run("reply", "t1", "n", code=1).stderr
    assert agent.heard == ["form", "ask again", "y"]


@pytest.mark.parametrize("answer", ["yes", '{"ok": true}'])
def test_a_repeated_reply_does_not_answer_the_next_question(either, agent, answer):
    either.run("send", "form", "--key", "k")
    ask_next(agent, "t1", "Spend $5000?")
    either.run("reply", "t1", answer)
    refusal = either.run("reply", "t1", answer, code=1).stderr
    assert ("Spend $5000?" in refusal, len(agent.heard)) == (True, 2)
    either.run("reply", "t1", answer, *refusal.split()[-2:])
    assert agent.heard[2:] == [answer]  # as text, since this question is


def test_a_json_object_answers_a_data_question_as_data(project, agent):
    project.run("send", "form", "--key", "k")
    assert "the answer is not JSON" in project.run("reply", "t1", "{ok: true}", code=2).stderr
    project.run("reply", "t1", '{"ok": true}')
    assert agent.heard == ["form", {"ok": True}]


def test_reply_and_cancel_know_of_a_task_that_goes_on_as_another(project, agent):
    project.run("send", "ask", "--key", "k")
    ask_next(agent, "t2", "Sure?")
    project.run("reply", "t1", "yes")
    assert "goes on as 't2'" in project.run("reply", "t1", "no", code=1).stderr
    assert project.json("cancel", "t1") == {
        "task_id": "t2",
        "source": "default",
        "state": "canceled",
    }


def test_a_task_is_cancelled_and_then_takes_no_answer(project, agent):
    project.run("send", "ask", "--key", "k")
    assert "it is in default" in project.run("cancel", "t1", "--source", "b", code=1).stderr
    for _ in range(2):
        assert project.run("cancel", "t1").stdout == "The task is canceled.\n"
    assert "is canceled, and asks nothing" in project.run("reply", "t1", "yes", code=1).stderr


def test_silent_and_overdue_tasks_are_listed(project, agent):
    project.run("send", "ask", "--key", "k", "--deadline", "1h")
    project.handlers("")
    project.replay(status("busy", "working"), status("ended"))
    with closing(sqlite3.connect(project.folder / "receiver.db")) as ledger, ledger:
        ledger.execute(
            "UPDATE ledger_tasks SET updated_at = updated_at - 7200, error = 'too large', "
            "deadline_at = deadline_at - 7200 WHERE task_id <> 'busy'"
        )
    for options in (["--silent", "1h"], ["--overdue"]):
        assert [task["task_id"] for task in project.json("tasks", *options)] == ["t1"]
    assert "1 task no longer followed" in project.run("status").stdout
    assert "too large" in project.run("tasks", "--overdue").stdout
    assert project.json("tasks", "--silent", "3h") == []
    assert "a period such as" in project.run("tasks", "--silent", "soon", code=2).stderr


def test_status_tells_of_a_restored_copy_and_its_unsure_sends(project, agent):
    project.run("send", "hello", "--key", "k", "--queue")
    project.run("backup", "copy.db")
    project.env["RECEIVER_LEDGER"] = "copy.db"
    assert "This is a restored copy" in project.run("status").stdout
    project.run("send", "hello", "--key", "later", "--queue")
    status = project.json("status")
    assert (status["sends"]["unsure"], bool(status["restored"]["at"])) == (1, True)
