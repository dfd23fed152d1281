"""A ledger that a released version wrote opens whole, and work on it goes on."""

import hashlib
import json

import pytest

from receiver import AgentError, KeyConflict, Receiver
from receiver.db.database import LEDGER
from tests.opened import open_app
from tests.released.project import LATEST, differences, push, send, summary, wait_for_runs
from tests.support import snapshot, status

ASKS = {"state": "input-required", "at": 200, "text": "Which size?"}
only_latest = pytest.mark.parametrize("fixture", [LATEST], ids=[LATEST.name])


def assert_as_released(expected, name, actual):
    found = differences(expected[name], actual, name)
    assert not found, "\n".join(found[:20])


def assert_same_calls(expected, name, calls):
    assert calls.keys() == expected[name].keys()
    assert_as_released(expected, name, calls)


def test_the_released_migrations_are_unchanged(fixture, expected):
    scripts = LEDGER.migrations.glob(f"000[1-{fixture.name[-1]}]_*.sql")
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in scripts}
    assert digests == expected["migrations"]


async def test_tasks_and_reports_read_the_same(project, expected):
    assert_as_released(expected, "tasks", await project.tasks(expected["names"]))
    reports = project.reports()
    for entry in [*reports["export"], *expected["reports"]["export"]]:  # 0.1 lost this mark
        entry["headers"] = {k: v.removesuffix(":ambiguous") for k, v in entry["headers"].items()}
    assert_as_released(expected, "reports", reports)
    assert project.json("check")["problems"] == []


def test_old_duplicates_stay_duplicates(project, expected):
    # Version 0.1 dropped some reported bodies as duplicates of *other* bodies. That was
    # a mistake, so they may count as new now. They must not end their task a second time.
    repeats = [each for each in expected["before"] if "again" in each]
    recorded = {each["body"] for each in repeats if each["answer"][0] == 202}
    dropped = [each for each in repeats if each["reported"] and each["body"] not in recorded]
    repeats = [each for each in repeats if each not in dropped]
    with project.sidecar() as sidecar:
        wait_for_runs(sidecar)
        wrong = [
            f"{each['body']}: was {each['again']}, is {answer}"
            for each in repeats
            if (answer := push(sidecar, each, expected["tokens"])) != each["again"]
        ]
        assert not wrong, "\n".join(wrong)
        assert {push(sidecar, each, expected["tokens"])[0] for each in dropped} <= {200, 202}
        wait_for_runs(sidecar)
    ended = {name: calls for name, calls in project.calls().items() if name.startswith("ended ")}
    assert {name: len(calls) for name, calls in ended.items()} == {"ended on 'deferred'": 1}


def test_a_replay_of_old_traffic_or_of_an_old_export_adds_nothing(project, fixture, expected):
    def key(each):  # of a signed push, 0.2 stored the webhook-id
        return (fixture.name != "0.1" and each.get("webhook-id")) or each["key"]

    traffic = [
        {"body": each["body"], "source": each["source"]}
        | ({"headers": {"Idempotency-Key": key(each)}} if each["key"] else {})
        for each in expected["before"]
        if each["answer"][0] == 202
    ]
    for entries in (traffic, expected["reports"]["export"]):
        counts = project.json("replay", "-", input="\n".join(map(json.dumps, entries)), check=False)
        assert (counts["accepted"], counts["duplicates"]) == (0, len(entries))


async def test_unfinished_runs_and_tasks_go_on(project, expected):
    with project.sidecar() as sidecar:
        wait_for_runs(sidecar)
        assert_same_calls(expected, "unfinished calls", project.calls())
        assert_as_released(
            expected, "run states", {run["id"]: run["state"] for run in project.json("runs")}
        )

        (project.folder / "calls.jsonl").unlink()
        after = [
            each | {"answer": push(sidecar, each, expected["tokens"])} for each in expected["after"]
        ]
        wrong = [
            f"{new['body']}: was {old['answer']}, is {new['answer']}"
            for old, new in zip(expected["after"], after, strict=True)
            if old != new
        ]
        assert not wrong, "\n".join(wrong)
        wait_for_runs(sidecar)
    assert_same_calls(expected, "later calls", project.calls())
    assert_as_released(expected, "later tasks", await project.tasks(expected["names"]))


async def test_answered_keys_send_nothing_again(project, expected):
    sent = expected["sent"]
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


async def test_a_push_with_its_old_token_settles_a_send_whose_answer_was_lost(project, expected):
    with project.sidecar() as sidecar:
        answer = sidecar.push(
            status("found", "working"), source="billing", token=expected["tokens"]["lost"]
        )
        assert answer.status_code == 202
    async with project.app().running(dispatch=False) as app:
        assert await send(app, "lost") == ["found", "c1", None]
        assert (await app.get_task("found", source="billing")).ref == "order-2"
    assert project.agent.sends == []


async def test_a_key_with_an_unanswered_try_is_unsure_and_not_sent_again(project, fixture):
    # 0.1 did not record that a send was refused.
    unsure = ["lost", "refused" if fixture.name == "0.1" else "lost-then-refused"]
    async with project.app().running(dispatch=False) as app:
        for key in unsure:
            with pytest.raises(AgentError, match="may have started"):
                await send(app, key)
        if fixture.name != "0.1":
            project.agent.tasks["reply-lost"] = snapshot("reply-lost", **ASKS)
            with pytest.raises(AgentError, match="may have started"):
                await app.reply("reply-lost", "reply-lost", key="reply-lost", source="billing")
    assert project.agent.sends == []


@only_latest
async def test_a_refused_reply_is_repeated(project):
    project.agent.tasks["reply-refused"] = snapshot("reply-refused", **ASKS)
    app = project.app()
    assert await app.reply("reply-refused", "reply-refused", key="reply-refused", source="billing")
    assert len(project.agent.sends) == 1


@only_latest
async def test_a_refused_send_is_repeated_and_gets_runs_for_the_stored_handlers(project, expected):
    assert await send(project.app(), "refused") == ["refused", "c1", None]
    [call] = project.agent.sends
    assert call["message"]["messageId"] == expected["sent"]["refused message id"]
    assert [run["handler"] for run in project.json("runs", "--task", "refused")] == ["every"]


async def test_stored_handlers_stay_subscribed_when_another_app_starts_first(project):
    audit = Receiver(name="audit")
    audit.on_status("working", name="audit")(lambda: None)
    async with open_app(audit, str(project.ledger)) as r:
        await r.handle(status("new"))
    runs = project.json("runs", "--task", "new")
    assert sorted(run["handler"] for run in runs) == ["ended", "every"]
