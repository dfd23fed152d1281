"""A task's answer and its question."""

import io
import json
from dataclasses import dataclass

import msgspec
import pydantic
import pytest

from receiver import InvalidPayload, Receiver
from receiver.protocol.model import Artifact, Message, Part, State, Status, Task
from receiver.protocol.parts import to_parts
from receiver.settings import Source
from tests.dedupe.story import bare
from tests.opened import open_app
from tests.support import DATA, artifact, message, snapshot, status


def agent(text):
    return message(text, text, taskId="t1")


def piece(text):
    return message("shared", text, taskId="t1")


def user(text):
    return message(text, text, taskId="t1", role="ROLE_USER")


def history(*messages, state="completed"):
    return snapshot(state=state, history=[each["message"] for each in messages])


THOUGHT = {"text": "Hmm.", "metadata": {"adk_thought": True}}
THINKING = {"text": "Hmm.", "metadata": {"type": "thinking"}}
RESPONSE = {"data": {"response": {"sky": "sunny"}}, "metadata": {"adk_type": "function_response"}}
TOOL_RESULTS = {"data": {"tool_results": [{"content": "blue"}]}}
STOCK = "Task completed successfully"


def call(**args):
    return {"data": {"name": "tool", "args": args}, "metadata": {"adk_type": "function_call"}}


def saying(*parts, name="m", role="ROLE_AGENT"):
    parts = [{"text": each} if isinstance(each, str) else each for each in parts]
    return {"message": {"messageId": name, "role": role, "parts": parts}}


def status_with(state, *parts, name="m"):
    payload = bare(state)
    payload["statusUpdate"]["status"] |= saying(*parts, name=name)
    return payload


def giving(artifact_id, *parts, append=False, **fields):
    payload = artifact(artifact_id=artifact_id, append=append)
    parts = saying(*parts)["message"]["parts"]
    payload["artifactUpdate"]["artifact"] |= {"parts": parts, **fields}
    return payload


def by(author, artifact_id, *parts):
    return giving(artifact_id, *parts, metadata={"adk_author": author})


def interrupt(artifact_id, value):
    return giving(artifact_id, {"data": {"id": "i", "value": value}}, name="Interrupt")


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
    # Thoughts
    ([giving("a", THOUGHT), giving("a", "b", append=True), giving("a", THOUGHT, append=True)], "b"),
    ([giving("a", THOUGHT), status_with("completed", THOUGHT, "s")], "s"),
    ([working("w"), status_with("working", THOUGHT), status()], "w"),
    ([history(user("u"), saying(THINKING, "h"))], "h"),
    # Tools
    ([giving("a", "Let me see."), giving("a", call(), "Wait.", append=True), status()], ""),
    ([giving("a", "Let me see.", call(), RESPONSE, "b")], "b"),
    ([by("x", "a", "Let me see."), by("x", "b", call()), by("x", "c", "c")], "c"),
    ([by("x", "a", "a"), by("y", "b", call()), by("y", "c", "c")], "a\nc"),
    ([by("x", "a", "a"), by("x", "b", call()), by("x", "c", RESPONSE), status()], "a"),
    ([working("Let me see."), status_with("working", call()), status()], ""),
    ([history(user("u"), agent("Let me see."), saying(TOOL_RESULTS))], ""),
    ([giving("a", "I ask."), status_with("input-required", call()), giving("b", "b")], "b"),
    # Old questions
    ([status_with("input-required", "Which?"), status_with("canceled", "Which?")], ""),
    ([status_with("input-required", "Which?"), history(user("u"), saying("Which?"))], ""),
    ([interrupt("i", "Which?"), bare("input-required"), status()], ""),
    # Stock phrases
    ([history(user("u"), agent("h"), state="working"), status(text=STOCK)], "h"),
    ([status(text=STOCK)], ""),
    ([giving("a", STOCK)], STOCK),
]


async def loaded(r, name, payloads):
    """The task, which must be the same whether or not it was loaded after each update."""
    tasks = []
    for task_id in (f"warm{name}", f"cold{name}"):
        for payload in payloads:
            await r.push(msgspec.json.encode(payload).replace(b'"t1"', f'"{task_id}"'.encode()))
            if not tasks:
                await r.ledger.tasks.load("default", task_id)
        tasks.append(await r.ledger.tasks.load("default", task_id))
    warm, cold = [(t.text, t.data, t.files, t.question and t.question.text) for t in tasks]
    assert warm == cold, name
    return tasks[0]


async def test_the_text_is_the_answer_wherever_the_agent_has_put_it(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        for number, (payloads, text) in enumerate(ANSWERS):
            task = await loaded(r, number, payloads)
            assert (task.text, task.data) == (text, None), number


async def test_what_real_frameworks_send(ledger_url):
    answers = json.loads((DATA / "answers/expected.json").read_text())
    sources = dict.fromkeys(["default", *answers], Source())
    async with open_app(Receiver(), ledger_url, dispatch=False, sources=sources) as r:
        for name in answers:
            for line in (DATA / "answers" / name).read_bytes().splitlines():
                await r.push(line, source=name, replay=name)
        tasks = [await r.ledger.tasks.load(name, each["task"]) for name, each in answers.items()]
    for task, (name, expected) in zip(tasks, answers.items(), strict=True):
        question = task.question and task.question.text
        found = {"task": task.id, "state": task.state, "text": task.text, "data": task.data}
        found["question"] = question
        assert {key: found[key] for key in expected} == expected, name
        assert task.ended == (question is None)
        if task.data:
            assert task.parse(dict) == task.data
        else:
            with pytest.raises(InvalidPayload):
                task.parse(dict)
        assert ("thought" in name) == any("THOUGHT." in each.text for each in task.artifacts)


ASKS = bare("input-required")
FORM = {"fields": ["colour"], "message": "Which?"}
QUESTIONS = [
    ([giving("a", "Draft"), status_with("input-required", THOUGHT, "Which?")], "Which?", None),
    ([status_with("auth-required", "Sign in", {"data": FORM})], "Sign in", FORM),
    ([status_with("input-required", {"data": FORM})], "Which?", FORM),
    ([status_with("input-required", "I ask.", call(what="Which?"))], "Which?", {"what": "Which?"}),
    ([status_with("input-required", "Pay?", call(cents=5))], "Pay?", {"cents": 5}),
    ([status_with("input-required", call(form=FORM))], "Which?", {"form": FORM}),
    ([interrupt("i", FORM), ASKS], "Which?", FORM),
    ([interrupt("i", "Old?"), ASKS, bare("working"), interrupt("j", "New?"), ASKS], "New?", None),
    ([interrupt("i", "Old?"), ASKS, bare("working"), ASKS], "", None),
    ([giving("a", "Which?"), ASKS], "Which?", None),
    ([history(user("u"), agent("Which?"), state="input-required")], "Which?", None),
]


async def test_the_question_wherever_the_agent_has_put_it(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:
        for number, (payloads, text, data) in enumerate(QUESTIONS):
            question = (await loaded(r, number, payloads)).question
            assert (question.text, question.data) == (text, data), number
        [update] = (await r.push(status_with("input-required", call(question="Which?")))).new
        task = await r.ledger.tasks.load("default", "t1")
        assert (task.question.id, task.text, update.text) == (update.id, "Which?", "Which?")
        assert (task.data, task.ended) == (None, False)
        await r.push(status())
        assert (await r.ledger.tasks.load("default", "t1")).question is None


async def test_an_updates_text_has_no_thoughts_but_has_a_question(tmp_path):
    parts = THOUGHT, "Let me see.", call()
    async with open_app(Receiver(), str(tmp_path / "a.db"), dispatch=False) as r:
        for payload in (giving("a", *parts), status_with("working", *parts), saying(*parts)):
            [update] = (await r.push(payload)).new
            assert update.text == update.to_dict()["text"] == "Let me see."
            assert "Hmm." in json.dumps(update.to_dict())
        [update] = (await r.push(interrupt("i", "Which?"))).new
        assert update.text == "Which?"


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


@pytest.mark.parametrize(
    ("part", "data"),
    [
        (Part(text=" [1]\n"), [1]),
        (Part(text='```json\n{"a": 1}\n```\n'), {"a": 1}),
        (Part(text="7"), None),
        (Part(text='Here: {"a": 1}'), None),
        (Part(text="[" * 10_000), None),
        (Part(data=0), 0),
        (Part(data={"result": 1}), {"result": 1}),
        (Part(data={"result": 1}, metadata={"json_schema": {}}), {"result": 1}),
        (Part(data={"a": 1}, metadata={"type": ["thinking"], "adk_thought": False}), {"a": 1}),
    ],
)
def test_the_data(part, data):
    assert task(part).data == data


def test_the_files_are_those_of_the_answer():
    chart, link = Part(raw=b"png", filename="chart.png"), Part(url="https://example.com/a")
    sketch = Part(raw=b"png", metadata={"adk_thought": True})
    assert task(chart, Part(text="a", raw=b"", url=""), sketch, link).files == (chart, link)
    assert task(Part(text="a"), said=[link]).files == (link,)


def test_a_part_from_a_file(tmp_path):
    path = tmp_path / "Résumé #1.PDF"
    path.write_bytes(b"\xff\r\n")
    expected = Part(raw=b"\xff\r\n", filename=path.name, media_type="application/pdf")
    with path.open("rb") as file:
        assert Part.from_file(path) == Part.from_file(str(path)) == Part.from_file(file) == expected
    assert to_parts(expected) == (expected,)
    unknown = "application/octet-stream"
    assert Part.from_file(io.BytesIO(b"")) == Part(raw=b"", media_type=unknown)
    assert Part.from_file(path.rename(tmp_path / "a.csv.gz")).media_type == unknown
    for wrong in (io.StringIO("text"), io.TextIOWrapper(io.BytesIO(b"\xff"), "utf-8"), b"content"):
        with pytest.raises(InvalidPayload, match='opened with "rb"'):
            Part.from_file(wrong)
