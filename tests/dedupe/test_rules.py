"""The identity rules, without a database."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from receiver.dedupe.keys import run_key, sender_key_digest
from tests.dedupe.story import Story, bare, chunk, said, seeded, whole
from tests.support import artifact, message, snapshot, status


@pytest.mark.parametrize(
    ("payloads", "expected"),
    [
        ([bare("working"), bare("submitted"), bare("submitted")], "working submitted-"),
        ([bare("working"), bare("completed"), bare("working")], "working completed"),
        ([bare("working", at=5), bare("input-required", at=4)], "working input-required-"),
        ([bare("working", at=5), bare("completed", at=4)], "working completed"),
        (
            [bare("working", at=1, generation=3), bare("auth-required", at=2, generation=2)],
            "working auth-required-",
        ),
        (
            [bare("working", generation=2), bare("input-required", generation=2)],
            "working input-required",
        ),
        ([bare("working", at=1, metadata={"a": 1}), bare("working", at=1)], "working"),
        ([bare("working", at=1, metadata={"a": 1}), snapshot(state="working", at=1)], "working"),
        (
            [bare("working", at=1, metadata={"a": 1}), bare("working", at=1, metadata={"a": True})],
            "working working",
        ),
        ([bare("working", at=1, metadata={}), bare("working", at=1, generation=0)], "working"),
        (
            [bare("working", at=1, generation=1), bare("working", at=1, generation=2)],
            "working working",
        ),
        ([bare("working", generation=1), snapshot(state="working", generation=4)], "working"),
        ([bare("working", metadata={"n": n}) for n in (1, 1, 2, 1)], "working working working?"),
        ([bare("paused", at=1)], "unknown"),
        (
            [
                snapshot(state=s, generation=g)
                for g, s in enumerate(["working", "input-required", "working"], 1)
            ],
            "working input-required working",
        ),
    ],
)
def test_statuses(payloads, expected):
    assert Story(*payloads).statuses == expected.split()


@pytest.mark.parametrize(
    ("payloads", "expected"),
    [
        ([chunk("b"), chunk("c"), artifact(text="a")], "abc"),
        ([artifact(text="a"), chunk("b"), artifact(text="a")], "ab"),
        ([artifact(text="a"), chunk("b"), chunk("c", last=True), chunk("b")], "abc"),
        ([artifact(text="a"), chunk("b"), chunk("b", last=True), chunk("b", last=True)], "abb"),
        ([artifact(text="a"), chunk("b"), status(), chunk("b"), chunk("c")], "abc"),
        ([artifact(text="a"), chunk("b", last=True), artifact(text="x"), chunk("b")], "xb"),
        ([whole("a", "b", "b"), artifact(text="a"), chunk("b"), chunk("b"), chunk("b")], "abbb"),
        ([artifact(text="a"), whole("a", "b"), chunk("c"), chunk("b")], "abcb"),
        ([whole("x", at=2), whole("y", at=1)], "x"),
        ([whole("x"), whole("y"), whole("x")], "x"),
        (
            [
                artifact(text="a"),
                chunk("b"),
                chunk("b"),
                status(),
                whole("a", "b", state="completed"),
            ],
            "ab",
        ),
        ([artifact(text="a"), chunk("b"), whole("a", state="completed")], "a"),
        ([whole("ab", state="completed"), chunk("b"), artifact(text="a"), whole("ab", "c")], "ab"),
        ([whole("x", state="completed"), whole("y", state="canceled")], "x"),
        (
            [whole("a", "b", generation=3), chunk("b", generation=3), chunk("b", generation=4)],
            "abb",
        ),
        (
            [
                artifact(text="y", generation=5),
                artifact(text="x", generation=2),
                chunk("!", generation=3),
            ],
            "y",
        ),
        ([artifact(text="a"), chunk("b", last=True), chunk("b")], "abb"),
        ([artifact(text="a"), chunk("b"), status(), chunk("b", last=True)], "abb"),
        (
            [
                whole("a", "b", generation=2),
                artifact(text="a", generation=3),
                whole("a", "b", generation=2),
            ],
            "a",
        ),
        (
            [
                artifact(text="a", generation=1),
                bare("working", generation=4),
                whole("a", "b", generation=3),
                chunk("b", generation=5),
            ],
            "abb",
        ),
        ([artifact(text="\ud83d"), chunk(""), chunk("\ude00")], "😀"),
    ],
)
def test_artifacts(payloads, expected):
    assert Story(*payloads).text == expected


@pytest.mark.parametrize(
    ("second_turn", "text"),
    [
        ([artifact(text="Dear "), chunk("Ann"), chunk(".", last=True)], "Dear Ann."),
        ([chunk(" Bye"), chunk(".", last=True)], "Dear Bob. Bye."),
    ],
)
def test_a_second_turn_may_repeat_chunks_of_the_first(second_turn, text):
    draft = [artifact(text="Dear "), chunk("Bob"), chunk(".", last=True)]
    story = Story(*draft, bare("input-required", at=1), *draft)
    assert story.text == "Dear Bob."
    for payload in (bare("working", at=2), *second_turn):
        story.hear(payload)
    assert story.text == text


@pytest.mark.parametrize(
    ("payloads", "doubtful"),
    [
        ([artifact(text="a"), chunk("b")], False),
        ([artifact(text="a"), artifact(text="a")], False),
        ([artifact(text="a"), chunk("b"), artifact(text="a")], True),
        ([artifact(text="a"), chunk("b", last=True), chunk("b", last=True)], True),
        ([chunk("b")], True),
    ],
)
def test_a_guess_or_a_missing_first_chunk_leaves_the_task_in_doubt(payloads, doubtful):
    assert Story(*payloads).known.state.needs_refetch == doubtful


def test_collapse_drops_only_a_chunk_equal_to_the_one_before():
    chunks = [artifact(text="a"), chunk("b"), chunk("b"), chunk("c"), chunk("b")]
    assert Story(*chunks, collapse=True).text == "abcb"
    assert [new.ambiguous for new in Story(*chunks).updates] == [False, False, True, False, True]


def test_a_new_key_settles_an_unversioned_repeat_but_not_a_versioned_one():
    story = Story(chunk("b"), bare("working", at=1))
    (repeat,) = story.hear(chunk("b"), sender_key="k1")
    assert not repeat.ambiguous
    assert story.hear(bare("working", at=1), sender_key="k2") == []


def test_a_replay_adds_only_the_repeats_that_never_arrived():
    story = Story(artifact(text="a"), chunk("b"), chunk("b"))
    for replay in ("first", "second"):
        for payload in (artifact(text="a"), chunk("b"), chunk("b"), chunk("b")):
            story.hear(payload, replay=replay)
        assert story.text == "abbb"


def test_an_answer_that_a_push_overtook_changes_nothing_current():
    story = Story(bare("input-required"), artifact(text="new"))
    story.hear(whole("old", at=None), as_of=0)
    assert (story.statuses, story.text) == (["input-required"], "new")


@pytest.mark.parametrize("pushed", ["submitted", "working"])
def test_an_overtaken_answer_never_makes_a_stale_status_of_the_push_that_follows(pushed):
    story = Story(bare(pushed))
    story.hear(snapshot(state="input-required", at=1), as_of=0)
    story.hear(bare("input-required", at=1))
    assert story.statuses == [pushed, "input-required"]


def test_replaying_the_chunks_that_an_answer_has_brought_adds_nothing():
    story = Story(artifact(text="a"))
    story.hear(whole("a", "b", "c"), as_of=1)
    story.hear(chunk("d"))
    log = [artifact(text="a"), chunk("b"), chunk("c"), chunk("d")]
    assert [new for payload in log for new in story.hear(payload, replay="r")] == []


def test_a_chunk_that_may_be_a_late_one_is_kept_as_ambiguous():
    story = Story(whole("a", "b"), chunk("c"))
    assert [new.ambiguous for new in story.hear(chunk("b"))] == [True]


def test_the_ended_task_may_rename_an_artifact():
    final = whole("x", state="completed")
    final["task"]["artifacts"][0]["name"] = "final.pdf"
    assert Story(whole("x"), final).assembly.artifacts()[0].name == "final.pdf"


def test_a_question_that_has_lost_its_message_is_not_asked_again():
    def question(at, text=None):
        return whole("draft", state="input-required", at=at, text=text)

    story = Story(question(1, "Which?"), question(1), bare("working", at=2), question(1))
    assert story.statuses == ["input-required", "working"]
    assert len(story.hear(question(1, "And which?")) + story.hear(question(3))) == 2


def test_nor_is_one_that_never_had_a_timestamp():
    story = Story(snapshot(state="input-required", text="Which?", history=said("go")))
    story.hear(snapshot(state="input-required", history=said("go", "red")))
    assert story.statuses == ["input-required"]


@pytest.mark.parametrize(
    ("at", "late"),
    [
        (1, bare("working", at=1)),
        (1, snapshot(state="working", at=1, history=said("go"))),
        (None, snapshot(state="working", history=said("go"))),
    ],
)
def test_a_push_that_an_answer_overtook_does_not_displace_its_question(at, late):
    question = snapshot(state="input-required", text="Which?", at=at, history=said("go"))
    story = Story(question, as_of=0)
    story.hear(late)
    assert story.statuses == ["input-required", "working-"]

    caught_up = Story(question, as_of=0)
    caught_up.hear(question)
    caught_up.hear(late)
    assert caught_up.statuses == ["input-required", "working"]


def test_but_the_push_that_follows_the_reply_does():
    story = Story(snapshot(state="input-required", at=1, history=said("go")), as_of=0)
    story.hear(snapshot(state="working", at=1, history=said("go", "red")))
    assert story.statuses == ["input-required", "working"]


def test_keys_are_derived_as_they_always_were():
    """Ledgers and other people's systems hold these. If this fails, old duplicates become new."""
    story = Story(
        status(state="working", at=1, text="é", generation=2, metadata={"b": 1e-7, "a": [3, True]}),
        artifact(text="a\ud83d"),
        chunk("b"),
        chunk("b"),
        message(taskId="t1"),
        status(),
    )
    assert [new.id for new in story.updates] == [
        "8c2d67f33dbfe6e0d8e029077258a752",
        "2ad781ae6d4b88571e9047891c3e36ea",
        "6cb3c447813618a7c2c31feb256e09fc",
        "d9138597f4a9de62dc75bff4330bdd8f",
        "dab722ee5081a3d168d9e2bffec136ea",
        "21d98c41487a60187e2dcd6ba5a62bcf",
    ]
    assert [run_key("0" * 32, "refund"), sender_key_digest("s", "k")] == [
        "48c93f3add8db192f279c0301c1ebdb2",
        "cb15c54352858c5e7537a01729609654",
    ]


@st.composite
def generation_streams(draw):
    steps = st.one_of(
        st.builds(bare, st.sampled_from(["working", "input-required"])),
        st.builds(
            artifact,
            text=st.sampled_from(["ha", "ho"]),
            artifact_id=st.sampled_from("ab"),
            append=st.booleans(),
            last=st.booleans(),
        ),
    )
    stream = draw(st.lists(steps, min_size=1, max_size=12)) + draw(
        st.lists(st.builds(status), max_size=1)
    )
    for generation, payload in enumerate(stream, 1):
        next(iter(payload.values()))["generation"] = generation
    return stream, draw(
        st.permutations(stream + draw(st.lists(st.sampled_from(stream), max_size=12)))
    )


@seeded
@given(generation_streams())
def test_a_stream_with_generations_survives_any_duplication_and_order(streams):
    clean, mangled = (Story(*stream) for stream in streams)
    assert len(clean.updates) == len(streams[0])
    assert sorted(new.id for new in mangled.updates) == sorted(new.id for new in clean.updates)
    assert mangled.assembly.status == clean.assembly.status
    assert {each.id: each for each in mangled.assembly.artifacts()} == {
        each.id: each for each in clean.assembly.artifacts()
    }


states = st.sampled_from(["submitted", "working", "input-required", "completed", "failed"])


@seeded
@given(st.lists(st.builds(bare, states, at=st.integers(0, 4)), min_size=1, max_size=10), st.data())
def test_duplicating_timestamped_statuses_adds_nothing(stream, data):
    story = Story()
    for index, payload in enumerate(stream, 1):
        story.hear(payload)
        for copy in data.draw(st.lists(st.sampled_from(stream[:index]), max_size=3)):
            assert story.hear(copy) == []
    assert story.updates == Story(*stream).updates


texts = st.sampled_from("ab")
moments = st.none() | st.integers(0, 2)
anything = st.one_of(
    st.builds(bare, states, at=moments),
    st.builds(artifact, text=texts, append=st.booleans(), last=st.booleans()),
    st.builds(
        lambda parts, s, at: whole(*parts, state=s, at=at),
        st.lists(texts, max_size=3),
        states,
        moments,
    ),
)


@seeded
@given(st.lists(anything, max_size=14))
def test_replaying_any_traffic_adds_nothing_and_no_id_is_given_twice(stream):
    story = Story(*stream)
    assert [new for payload in stream for new in story.hear(payload, replay="r")] == []
    assert len({new.id for new in story.updates}) == len(story.updates)
    assert Story(*stream, replay="r").updates == story.updates
