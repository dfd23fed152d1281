"""One caller's key never shows, blocks or spoils another's."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from tests.guard.agent import bearer
from tests.guard.support import events, request, task_id
from tests.support import until

ANN, ANN_RENEWED, BOB = bearer("ann"), bearer("ann", jti="2"), bearer("bob")
FORGED = bearer("ann", secret="not the issuer's secret, but as long")


def rows(tmp_path):
    with closing(sqlite3.connect(f"file:{tmp_path}/guard.db?mode=ro", uri=True)) as connection:
        return connection.execute("SELECT * FROM guard_keys").fetchall()


async def test_each_caller_has_its_own_keys_and_a_renewed_jwt_is_the_same_caller(stored):
    callers = [ANN, BOB, {"X-API-Key": "one"}, {"X-API-Key": "two"}, {}]
    tasks = [task_id(await stored.caller.say(f"{n}", headers=h)) for n, h in enumerate(callers)]
    assert len(set(tasks)) == len(callers)
    callers[0] = ANN_RENEWED
    again = [task_id(await stored.caller.say(f"{n}", headers=h)) for n, h in enumerate(callers)]
    assert again == tasks
    assert len(stored.agent.heard) == len(callers)


async def test_a_credential_in_the_query_names_a_caller_and_goes_with_the_fetch(both):
    send = request("one", dialect="rest 1.0")
    answers = [await both.caller.request(**send, params={"api_key": key}) for key in "aba"]
    assert task_id(answers[0]) == task_id(answers[2]) != task_id(answers[1])
    assert both.agent.calls("get")[-1]["query_string"] == b"api_key=a"


async def test_a_function_of_the_scope_can_name_the_caller(guarded):
    at = await guarded(caller=lambda scope: dict(scope["headers"])[b"x-shop"])
    tasks = [task_id(await at.caller.say("one", headers={"X-Shop": shop})) for shop in "aba"]
    assert tasks[0] == tasks[2] != tasks[1]


@pytest.mark.parametrize("status", [401, 403])
async def test_a_forged_jwt_gets_one_answer_whatever_the_key_holds(
    both, status, tmp_path, short_wait
):
    both.agent.bad_token_status, both.agent.lists = status, False
    both.agent.faults["send"] = [500, 504]
    used = {"failed": "one", "unknown": "one", "task": "one", "message": "chat"}
    for key, text in used.items():
        await both.caller.say(text, key, headers=ANN)
    calling = asyncio.create_task(both.caller.say("silent", "calling", headers=ANN))
    await until(lambda: "silent" in both.agent.heard)
    before = rows(tmp_path)

    for key, text in (used | {"calling": "silent", "unused": "one"}).items():
        for content in (text, "other"):
            answer = await both.caller.say(content, key, headers=FORGED)
            assert (answer.status_code, answer.json()) == (status, {"detail": "bad token"})
    assert rows(tmp_path) == before
    assert task_id(await both.caller.say("mine", "unused", headers=ANN))
    both.agent.gate.set()
    await calling


async def test_a_forged_jwt_never_holds_a_key_even_for_a_moment(both):
    """If it did, a crash or a gateway's error in that moment would spoil the key for good."""
    assert (await both.caller.say("one", headers=FORGED)).status_code == 401
    assert both.agent.calls("send") == []


async def test_a_token_is_checked_once_and_other_credentials_never(both):
    for number, headers in enumerate([ANN, ANN, ANN, {"X-API-Key": "one"}, {}]):
        assert task_id(await both.caller.say("one", f"m{number}", headers=headers))
    assert len(both.agent.calls("get")) == 1


async def test_a_token_that_has_been_revoked_is_shown_nothing(guarded):
    at = await guarded()
    for text in ("one", "chat"):
        await at.caller.say(text, text, headers=ANN)
    at.agent.faults["get"] = [401] * 4
    for key, text in (("one", "one"), ("one", "other"), ("chat", "chat"), ("chat", "other")):
        assert (await at.caller.say(text, key, headers=ANN)).status_code == 401


async def test_a_kept_message_goes_only_to_the_same_credentials(stored):
    first = events(await stored.caller.say("chat", headers=ANN))
    renewed = await stored.caller.say("chat", headers=ANN_RENEWED)
    assert (renewed.status_code, "Hello" in renewed.text) == (409, False)
    assert events(await stored.caller.say("chat", headers=ANN)) == first
    assert stored.agent.heard == ["chat"]


async def test_neither_credentials_nor_content_are_stored_or_logged(guarded, tmp_path):
    at = await guarded(proxy=True)
    at.agent.faults["send"], at.agent.lists = [504], False
    headers = ANN | {"X-API-Key": "private-api-key", "Idempotency-Key": "private-key"}
    with capture_logs() as logged:
        for key in ("private-key", "private-key", "private-other", "private-other"):
            headers["Idempotency-Key"] = key
            await at.caller.say("private-text", "private-id", headers=headers)
    assert logged
    assert len(rows(tmp_path)) == 2
    kept = repr(logged).encode() + b"".join(
        path.read_bytes() for path in tmp_path.glob("guard.db*") if path.is_file()
    )
    for secret in ("private", ANN["Authorization"].split(".")[-1], "issuer"):
        assert secret.encode() not in kept


async def test_a_forged_jwt_that_the_agent_does_not_see_names_no_caller(guarded):
    """This agent reads the first of two headers, and the proxy drops what Connection names."""
    at = await guarded(proxy=True)
    for number, extra in enumerate((BOB, {"Connection": "Authorization"})):
        send = request("theirs", f"m{number}")
        send["headers"] = [*send["headers"].items(), *extra.items(), *FORGED.items()]
        assert task_id(await at.caller.request(**send))
        assert task_id(await at.caller.say("mine", f"m{number}", headers=ANN))
    assert at.agent.heard == ["theirs", "mine"] * 2
