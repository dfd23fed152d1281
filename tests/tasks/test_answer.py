"""`task.text` and `task.parse`."""

from dataclasses import dataclass

import msgspec
import pydantic
import pytest

from receiver import InvalidPayload, Receiver
from receiver.protocol.model import Artifact, Message, Part, State, Status, Task
from receiver.protocol.parts import to_parts
from tests.dedupe.story import bare
from tests.opened import open_app
from tests.support import artifact, message, snapshot, status


def agent(text):
    return message(text, text, taskId="t1")


def piece(text):
    return message("shared", text, taskId="t1")


def user(text):
    return message(text, text, taskId="t1", role="ROLE_USER")


def history(*messages, state="completed"):
    return snapshot(state=state, history=[each["message"] for each in messages])


def working(text, at=None):
    return bare("working", text=text, at=at)


ANSWERS = [
    ([artifact(text=t, artifact_id=f"a{t}") for t in ("a", "", "b")] + [status(text="s")], "a\nb"),
    ([artifact(text=""), working("w"), status(text="s")], "s"),
    ([working("first"), working("last"), bare("working", at=1), status()], "last"),
    ([working("w"), agent("m"), status()], "m"),
    ([agent("m"), working("w"), status()], "w"),
    ([working("w"), history(user("u"), agent("h"))], "h"),
    ([history(user("u"), agent("h"), state="working"), working("w"), status()], "w"),
    ([working("w"), status(), history(user("u"))], "w"),
    ([history(user("u"), agent("h"), user("again"))], ""),
    ([history(user("u"), state="working"), working("w"), history(user("u"), user("again"))], ""),
    ([working("w"), user("u"), status()], ""),
    ([bare("input-required", text="Which?"), bare("working"), status()], ""),
    ([status(at=3), working("late", at=2), working("earlier", at=1)], "late"),
    ([piece("a"), piece("b"), history(piece("ab"))], "ab"),
    ([status(), status(text="second")], "second"),
    ([status(), bare("canceled", text="too late")], ""),
]


async def test_the_text_is_the_answer_wherever_the_agent_has_put_it(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        for number, (payloads, text) in enumerate(ANSWERS):
            for name, loads_each_time in ((f"warm{number}", True), (f"cold{number}", False)):
                for payload in payloads:
                    await r.push(
                        msgspec.json.encode(payload).replace(b'"t1"', f'"{name}"'.encode())
                    )
                    if loads_each_time:
                        await r.ledger.tasks.load("default", name)
                assert (await r.ledger.tasks.load("default", name)).text == text, name


class AsStruct(msgspec.Struct):
    score: int
    weights: list[float] = []


@dataclass
class AsDataclass:
    score: int
    weights: list[float]


class AsModel(pydantic.BaseModel, strict=True):
    score: int
    weights: list[float]


KINDS = [AsStruct, AsDataclass, AsModel]


def task(*parts, said=(), **fields):
    status = Status(state=State.COMPLETED, message=Message(id="m", role="agent", parts=said))
    artifacts = [Artifact(id=str(number), parts=[part]) for number, part in enumerate(parts)]
    return Task(id="t", source="s", context_id=None, status=status, artifacts=artifacts, **fields)


@pytest.mark.parametrize("kind", KINDS)
def test_parse_takes_the_last_data_part_or_else_the_text(kind):
    expected = kind(score=7, weights=[1.0, 0.5])
    data, text = Part(data={"score": 7.0, "weights": [1.0, 0.5]}), '{"score":7,"weights":[1,0.5]}'
    for answer in (
        task(Part(data={"score": 1}), data, Part(text="Here you are"), said=[Part(data={})]),
        task(Part(text=text), said=[Part(data={})]),
        task(Part(url="u"), said=[data]),
        task(said=[Part(text=text)]),
        task(*to_parts(expected)),
    ):
        assert answer.parse(kind) == expected
        assert type(answer.parse(kind).score) is int
    assert task(Part(data=[data.data])).parse(list[kind]) == [expected]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (task(Part(data={"score": 7.5, "weights": []})), r"\$\.score"),
        (task(Part(data={"score": 7, "weights": ["secret"]})), r"\$\.weights"),
        (task(Part(data={"weights": []})), "score"),
        (task(Part(text="Seven")), "no data part, and its text is not JSON"),
        (task(), "neither data nor text"),
        (task(pruned=True), "pruned"),
    ],
)
def test_a_mismatch_names_its_cause_and_no_content(kind, answer, cause):
    with pytest.raises(InvalidPayload, match=cause) as raised:
        answer.parse(kind)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("content", [b"x", 3, AsStruct, {"score": 7}, [{"data": float("nan")}]])
def test_content_that_is_no_part_is_refused(content):
    with pytest.raises(InvalidPayload, match=r"parts\[0\]"):
        to_parts(content)
