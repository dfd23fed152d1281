"""A ledger that the released version wrote opens whole, and work on it goes on."""

import gzip
import hashlib
import json

import pytest

from receiver import KeyConflict
from tests.released.project import FIXTURE, differences, push, send, summary, wait_for_runs
from tests.support import ROOT, status

# What the released version answered. To read it: zless tests/data/released/expected.json.gz
EXPECTED = json.loads(gzip.decompress((FIXTURE / "expected.json.gz").read_bytes()))
TOKENS = EXPECTED["tokens"]


def assert_as_released(name, actual):
    found = differences(EXPECTED[name], actual, name)
    assert not found, "\n".join(found[:20])


def assert_same_calls(name, calls):
    assert calls.keys() == EXPECTED[name].keys()
    assert_as_released(name, calls)


def test_the_released_migrations_are_unchanged():
    scripts = ROOT.glob("receiver/**/0001_*.sql")
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in scripts}
    assert digests == EXPECTED["migrations"]


async def test_tasks_read_the_same(project):
    assert_as_released("tasks", await project.tasks(EXPECTED["names"]))


def test_commands_report_the_same(project):
    reports = project.reports()
    for entry in reports["export"]:  # The released export lost this mark.
        entry["headers"] = {k: v.removesuffix(":ambiguous") for k, v in entry["headers"].items()}
    assert_as_released("reports", reports)


def test_old_duplicates_stay_duplicates(project):
    # The released version dropped some reported bodies as duplicates of *other* bodies. That was
    # a mistake, so they may count as new now. They must not end their task a second time.
    repeats = [each for each in EXPECTED["before"] if "again" in each]
    recorded = {each["body"] for each in repeats if each["answer"][0] == 202}
    dropped = [each for each in repeats if each["reported"] and each["body"] not in recorded]
    repeats = [each for each in repeats if each not in dropped]
    with project.sidecar() as sidecar:
        wait_for_runs(sidecar)
        wrong = [
            f"{each['body']}: was {each['again']}, is {answer}"
            for each in repeats
            if (answer := push(sidecar, each, TOKENS)) != each["again"]
        ]
        assert not wrong, "\n".join(wrong)
        assert {push(sidecar, each, TOKENS)[0] for each in dropped} <= {200, 202}
        wait_for_runs(sidecar)
    ended = {name: calls for name, calls in project.calls().items() if name.startswith("ended ")}
    assert {name: len(calls) for name, calls in ended.items()} == {"ended on 'deferred'": 1}


def test_a_replay_of_old_traffic_adds_nothing(project):
    entries = [
        {"body": each["body"], "source": each["source"]}
        | ({"headers": {"Idempotency-Key": each["key"]}} if each["key"] else {})
        for each in EXPECTED["before"]
        if each["answer"][0] == 202
    ]
    assert_all_duplicates(project, entries)


def test_a_replay_of_an_old_export_adds_nothing(project):
    assert_all_duplicates(project, EXPECTED["reports"]["export"])


def assert_all_duplicates(project, entries):
    counts = project.json("replay", "-", input="\n".join(map(json.dumps, entries)), check=False)
    assert (counts["accepted"], counts["duplicates"]) == (0, len(entries))


async def test_unfinished_runs_and_tasks_go_on(project):
    with project.sidecar() as sidecar:
        wait_for_runs(sidecar)
        assert_same_calls("unfinished calls", project.calls())
        assert_as_released("run states", {run["id"]: run["state"] for run in project.json("runs")})

        (project.folder / "calls.jsonl").unlink()
        after = [each | {"answer": push(sidecar, each, TOKENS)} for each in EXPECTED["after"]]
        wrong = [
            f"{new['body']}: was {old['answer']}, is {new['answer']}"
            for old, new in zip(EXPECTED["after"], after, strict=True)
            if old != new
        ]
        assert not wrong, "\n".join(wrong)
        wait_for_runs(sidecar)
    assert_same_calls("later calls", project.calls())
    assert_as_released("later tasks", await project.tasks(EXPECTED["names"]))


async def test_answered_keys_send_nothing_again(project):
    sent = EXPECTED["sent"]
    async with project.app().running(dispatch=False) as app:
        assert await send(app, "answered") == sent["answered"]
        assert await send(app, "without-task") == sent["without-task"]
        reply = await app.reply("asked", "blue", key="colour", source="billing")
        assert summary(reply) == sent["reply"]
        with pytest.raises(KeyConflict):
            await send(app, "answered", ref="another order")
        with pytest.raises(KeyConflict):
            await app.reply("asked", "red", key="colour", source="billing")
    assert project.agent.sends == []


async def test_a_push_with_its_old_token_settles_a_send_whose_answer_was_lost(project):
    with project.sidecar() as sidecar:
        answer = sidecar.push(status("found", "working"), source="billing", token=TOKENS["lost"])
        assert answer.status_code == 202
    async with project.app().running(dispatch=False) as app:
        assert await send(app, "lost") == ["found", "c1", None]
        assert (await app.get_task("found", source="billing")).ref == "order-2"
    assert project.agent.sends == []


async def test_a_refused_send_is_repeated_and_gets_runs_for_the_stored_handlers(project):
    assert await send(project.app(), "refused") == ["refused", "c1", None]
    [call] = project.agent.sends
    assert call["message"]["messageId"] == EXPECTED["sent"]["refused message id"]
    assert [run["handler"] for run in project.json("runs", "--task", "refused")] == ["every"]
