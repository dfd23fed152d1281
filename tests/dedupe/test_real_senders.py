"""The rules for what real agents send: variations on the inputs in tests/data/reported."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dedupe.story import Story, bare, chunk, seeded, whole
from tests.support import artifact, message, snapshot, status


def with_parts(payload, *parts):
    payload["artifactUpdate"]["artifact"]["parts"] = list(parts)
    return payload


@pytest.mark.parametrize(
    ("payloads", "text"),
    [
        ([chunk("a"), chunk("b"), artifact(text="ab")], "ab"),
        ([chunk("a"), chunk("b"), artifact(text="ab!")], "ab!"),
        ([chunk("a"), chunk("b"), artifact(text="Other", last=True)], "Other"),
        ([chunk("b"), chunk("c"), artifact(text="b")], "bbc"),
        ([chunk("\ud83d"), chunk("\ude00"), artifact(text="😀")], "😀"),
        ([chunk("ab"), with_parts(artifact(), {"text": "a"}, {"text": "b"})], "ab"),
        ([chunk("a"), artifact(text="a", last=True), artifact(text="a", last=True)], "a"),
        ([chunk("a"), chunk("b"), artifact(text="ab", last=True), chunk("b")], "ab"),
        ([artifact(text="a"), chunk("b"), artifact(text="a", last=True)], "a"),
        ([artifact(text="1", last=True), chunk("0"), chunk("0"), chunk("0", last=True)], "1000"),
        ([artifact(text="1"), chunk("0"), chunk(".", last=True), chunk("5"), chunk("0")], "10.50"),
    ],
)
def test_whole_texts_and_chunks_after_the_last(payloads, text):
    assert Story(*payloads).text == text


def test_a_first_chunk_does_not_replace_the_data_that_overtook_it():
    story = Story(with_parts(chunk(""), {"data": 1}), artifact(text="a"))
    assert [part.to_dict() for part in story.assembly.artifacts()[0].parts] == [
        {"text": "a"},
        {"data": 1},
    ]


def test_unrecognised_parts_count_towards_identity():
    first, other = (with_parts(artifact(), {"file_url": url}) for url in "ab")
    assert len(Story(first, first, other).updates) == 2


@pytest.mark.parametrize(
    ("first", "second", "stale"),
    [
        ("2026-05-04T09:00:01.250Z", "2026-05-04T09:00:01Z", False),
        ("2026-05-04T09:00:01.250999Z", "2026-05-04T09:00:01.250Z", False),
        ("2026-05-04T09:00:30Z", "2026-05-04T09:00Z", False),
        ("2026-05-04T09:00:30", "2026-05-04", False),
        ("2026-05-04T11:00:00", "2026-05-04T09:00:01Z", False),
        ("2026-05-04T09:00:01+00:00", "2026-05-04T04:00:02", False),
        ("2026-05-04T09:00:01Z", "1970-01-01T00:00:00Z", False),
        ("2026-05-04T09:00:02.001Z", "2026-05-04T09:00:01Z", True),
        ("2026-05-04T09:00:01.250Z", "2026-05-04T09:00:01.000Z", True),
        ("2026-05-04T09:00:02", "2026-05-04 09:00:01.5", True),
        ("2026-05-04T09:00:02Z", "2026-05-04T11:00:01+02:00", True),
    ],
)
@pytest.mark.parametrize("build", [status, snapshot])
def test_a_status_is_stale_only_when_it_is_certainly_older(build, first, second, stale):
    story = Story(build(state="working", at=first), build(state="input-required", at=second))
    assert story.statuses == ["working", "input-required" + "-" * stale]


def test_submitted_never_outranks_another_state():
    assert Story(bare("submitted", at=9), bare("working", at=1)).statuses[1] == "working"
    assert Story(bare("working", at=1), bare("submitted", at=9)).statuses[1] == "submitted-"
    assert Story(whole("a", state="submitted", at=9), whole("b", at=1)).text == "b"


def test_a_second_ending_is_kept_only_if_it_says_something_else():
    story = Story(status(text="one", at=1), status(text="one", at=2), status(at=3))
    assert story.statuses == ["completed"]
    for payload in (status(text="two", at=4), snapshot(text="two", at=5), status(text="one")):
        story.hear(payload)
    assert story.statuses == ["completed", "completed-"]
    assert story.assembly.status.text == "one"


def test_a_message_is_known_by_its_id_and_content():
    texts = [("m1", "a"), ("m1", "b"), ("m1", "a"), ("m2", "a"), ("", "a"), ("", "c"), ("", "a")]
    story = Story(*(message(name, text, taskId="t1") for name, text in texts))
    assert story.messages == ["a", "b", "a", "a", "c"]
    assert len({new.id for new in story.updates}) == 5


def test_a_shared_generation_gives_way_to_the_other_rules():
    turns = [bare(state, generation=1) for state in ("working", "input-required", "working")]
    assert Story(*turns).statuses == ["working", "input-required", "working?"]
    tasks = [snapshot(state=s, generation=1) for s in ("working", "input-required", "working")]
    assert Story(*tasks).statuses == ["working", "input-required", "working?"]
    early = bare("working", at=1, generation=7, metadata={"a": 1})
    story = Story(early, bare("working", at=2, generation=7), early)
    story.hear(bare("input-required", at=3, generation=1))
    assert story.statuses == ["working", "working", "input-required"]


def test_a_snapshot_may_have_the_generation_of_its_last_event():
    chunks = [artifact(text="a", generation=1), chunk("b", generation=2)]
    assert Story(*chunks, whole("a", "b", generation=2), *chunks).text == "ab"


texts, generations = st.sampled_from("ab"), st.integers(0, 3)
states = st.sampled_from(["submitted", "working", "input-required", "completed"])
anything = st.one_of(
    st.builds(bare, states, text=st.none() | texts, generation=generations),
    st.builds(
        artifact, text=texts, append=st.booleans(), last=st.booleans(), generation=generations
    ),
    st.builds(message, st.sampled_from(["", "m"]), texts, taskId=st.just("t1")),
    st.builds(
        lambda parts, state, generation: whole(*parts, state=state, at=None, generation=generation),
        st.lists(texts, max_size=3),
        states,
        generations,
    ),
)


@seeded
@given(st.lists(anything, max_size=14))
def test_a_replay_adds_nothing_whatever_the_generations_were(stream):
    story = Story(*stream)
    assert [new for payload in stream for new in story.hear(payload, replay="r")] == []
    assert len({new.id for new in story.updates}) == len(story.updates)
