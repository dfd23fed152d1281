"""`erase`, `check`, and what `status`, `tasks` and `show` say of labels, notices and agents."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing

import pytest

from receiver import AgentError, Receiver
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.labels import TaskLabels
from receiver.replay.feed import replay
from receiver.replay.files import read_paths
from tests.agents.scripted import URL, ScriptedAgent, error
from tests.cli.project import NOTE_ENDINGS, module, totals
from tests.db.damage import damage
from tests.opened import open_app
from tests.support import artifact, encode, eventually, status

ALARMED = """
@app.on_status("completed", max_attempts=1)
async def refund():
    raise OSError("the bank is closed")

@app.on_failure()
async def alarm():
    pass
"""


def in_ledger(project, work):
    async def main():
        async with open_app(Receiver(), str(project.folder / "receiver.db"), dispatch=False) as r:
            await work(r)

    asyncio.run(main())


def test_erase_says_what_it_did_and_what_it_cannot_reach(either):
    either.handlers(ALARMED)
    either.replay({"ref": "order-7", "body": status("a", text="secret")}, code=1)
    assert "either --task or --ref" in either.run("erase", code=2).stderr
    said = either.run("erase", "--ref", "order-7").stdout
    assert "Erased 1 task and 0 refused bodies.\nDropped 1 unfinished run." in said
    assert "backups" in said
    assert ("server log" in said) == ("://" in either.env["RECEIVER_LEDGER"])
    assert "No task has the ref" in either.run("erase", "--ref", "order-7", code=1).stderr
    assert either.replay(status("a", text="secret")) == totals(duplicates=1)


def test_a_sidecar_goes_on_after_its_file_was_rewritten(forked, project):
    path = project.folder / "receiver.db"
    in_ledger(project, lambda r: r.push(artifact("a", "secret " * 100_000)))
    running = forked(module(NOTE_ENDINGS))
    assert running.push(status("a")).status_code == 202
    eventually(lambda: running.events("run.succeeded"))
    project.run("erase", "--task", "a")
    assert path.stat().st_size < 700_000
    assert b"secret" not in path.read_bytes() + path.with_name("receiver.db-wal").read_bytes()
    assert [running.push(status(task)).status_code for task in "ab"] == [200, 202]
    assert not running.events("ledger.file_lost")


def test_check_finds_an_unreadable_payload_and_the_other_commands_go_on(either, request):
    either.handlers()
    either.replay(artifact("a", "text"), status("a"))
    assert either.json("check") == {"ok": True, "problems": []}
    url, spoil = either.env["RECEIVER_LEDGER"], "ledger_updates SET payload = '{' WHERE seq = 1"
    if "://" in url:
        script = f"CREATE EXTENSION amcheck; UPDATE a2a_receiver.{spoil}"
        request.getfixturevalue("postgres").sql(url, script)
    else:
        with closing(sqlite3.connect(url)) as connection, connection:
            connection.execute(f"UPDATE {spoil}")
    assert "task 'a' of default: update 1 cannot be read" in either.run("check", code=1).stdout
    assert "cannot be read" in either.run("show", "a").stdout
    assert "completed" in either.run("tasks").stdout


def test_check_and_backup_fail_on_a_damaged_index(project):
    in_ledger(project, lambda r: r.push(status()))
    damage(project.folder / "receiver.db", "ledger_tasks_by_age")
    assert project.json("check", code=1)["problems"]
    assert "is damaged" in project.run("backup", "copy.db", code=1).stderr


def test_tasks_and_show_have_topic_deadline_and_answer(project):
    async def fill(r):
        labels = TaskLabels(topic="score", deadline_at=1_900_000_000.0)
        await r.push(status("a", text="Seven\x1b[2J"), labels=labels)
        await r.push(status("b", "working"))

    in_ledger(project, fill)
    for text in (project.run("tasks").stdout, project.run("show", "a").stdout):
        for wanted in ("Topic", "score", "Deadline", "2030-03-1", "Answer", r"Seven\x1b"):
            assert wanted in text
    [listed] = project.json("tasks", "--topic", "score", "--answers")
    for each in (listed, project.json("show", "a")):
        assert (each["topic"], each["deadline_at"]) == ("score", 1_900_000_000)
        assert each["answer"] == "Seven\x1b[2J"


def test_show_has_notices_and_status_has_paused_handlers(project):
    project.handlers(ALARMED)
    project.replay(status("a"), code=1)
    text = project.run("show", "a").stdout
    assert "failure notice: the run 1.1.refund is failed\n       succeeded  1.2.alarm" in text
    project.run("pause", "refund")
    assert "`receiver resume refund`" in project.run("status").stdout
    assert project.json("status")["paused_handlers"] == ["refund"]


def test_status_quotes_an_agent_that_keeps_failing(project):
    async def fail():
        agent = ScriptedAgent(str(project.folder / "receiver.db"))
        agent.always(error(-32603, "The quota is used up\x1b[2J"))
        async with agent.open() as agents:
            await agent.push(status("t1", "working"))
            with pytest.raises(AgentError):
                await agents.track("t1", source="default")

    asyncio.run(fail())
    assert project.json("status")["failing_sources"] == {}  # these settings name no agent
    project.write("receiver.toml", f"sources.default.agent = '{URL}'")
    said = project.run("status").stdout
    assert re.search("agent of default have failed since .*The quota is used up", said)
    assert "\x1b" not in said
    assert "quota" in project.json("status")["failing_sources"]["default"]["error"]


@pytest.mark.parametrize(
    ("body", "wrong", "right"),
    [
        (encode(status("t"))[:-1] + b"?", "?", "}"),
        (encode(status("t", text="caf?")).replace(b"?", b"\xe9"), r"\\xe9", "e"),
        (encode(status("t")).decode().encode("utf-16"), "", ""),
        (b"[" + encode(status("t")) + b"]", '"[', '"'),
        (encode(status("t")).replace(b'"t"', b'"t", "taskId": 7.5'), r", \"taskId\": 7.5", ""),
        (json.dumps({"body": status("t")}).encode(), None, None),
    ],
    ids=["cut short", "not UTF-8", "UTF-16", "in an array", "repeated key", "wrapped"],
)
async def test_a_refused_bodys_file_replays_once_it_is_mended(tmp_path, body, wrong, right):
    async with open_app(Receiver(), str(tmp_path / "receiver.db"), dispatch=False) as r:
        token = await r.ledger.tokens.issue("default", labels=TaskLabels(ref="order-7"))
        assert (await r.push(body, token=token_hash(token))).result == "invalid"
        name, content = await r.ledger.reports.refused_file(1)
        assert await r.ledger.reports.refused_file(2) is None
        text = content.decode()
        if wrong is None:
            recording = json.loads(text)
            text = json.dumps(recording | recording["body"], indent=2)
        else:
            text = text.replace(wrong, right).replace(']"\n', '"\n')
        (tmp_path / name).write_text(text)
        entries = read_paths([tmp_path / name])
        results = [
            got.result
            async for _, got in replay(r.components.settings, r.components.intake, entries)
        ]
        assert results == ["accepted"]
        assert (await r.ledger.tasks.load("default", "t")).ref == "order-7"
