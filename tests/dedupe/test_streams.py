"""A stream is in order and repeats nothing, and snapshots beside it must not double its text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dedupe.story import Story, bare, chunk, seeded, whole
from tests.support import artifact, message, snapshot


class Followed(Story):
    def stream(self, *payloads):
        for payload in payloads:
            self.hear(payload, streamed=True)
        return self

    def subscribe(self, task):
        self.hear(task, streamed=True, as_of=self.known.state.seq)
        return self

    def poll(self, task):
        self.hear(task, as_of=self.known.state.seq)
        return self


def test_repeats_are_new_and_not_ambiguous():
    story = Followed().stream(artifact(text="1"), chunk("0", last=True), chunk("0", last=True))
    story.stream(*map(bare, ["working", "input-required", "input-required", "working"]))
    story.stream(*[message("m", "0", taskId="t1")] * 2)
    assert (story.text, story.messages) == ("100", ["0", "0"])
    assert story.statuses == ["working", "input-required", "input-required", "working"]
    assert not any(new.ambiguous for new in story.updates)
    assert not story.known.state.needs_refetch


@pytest.mark.parametrize("polled_before", [False, True])
def test_a_chunk_after_the_opening_snapshot_is_new(polled_before):
    story = Followed().stream(artifact(text="ha"))
    if polled_before:
        story.poll(whole("ha", "ha"))
    story.subscribe(whole("ha", "ha")).stream(chunk("ha"))
    assert story.text == "hahaha"
    assert not any(new.ambiguous for new in story.updates)


def test_an_update_without_append_never_goes_in_front():
    assert Followed().stream(chunk("draft"), artifact(text="Final")).text == "Final"


def test_the_order_of_a_stream_outranks_its_clock():
    story = Followed().stream(bare("working", at=5), bare("input-required", at=4))
    assert story.statuses == ["working", "input-required"]


def test_a_stream_that_lags_behind_a_poll_does_not_displace_its_question():
    question = {"state": "input-required", "text": "Which?"}
    story = Followed().poll(snapshot(**question)).stream(bare("working"), bare(**question))
    story.stream(bare("working", text="Thanks"))
    assert story.statuses == ["input-required", "working-", "working"]


def test_replaying_a_capture_of_the_stream_adds_nothing():
    events = [artifact(text="a"), chunk("b"), chunk("b"), bare("working")]
    story = Followed().stream(*events)
    assert [new for payload in events for new in story.hear(payload, replay="r")] == []


def test_pushed_chunks_are_found_in_a_snapshot_that_joins_them():
    story = Followed(artifact(text="a")).poll(whole("abc"))
    for payload in (chunk("b"), chunk("c"), chunk("b")):
        story.hear(payload)
    assert story.text == "abcb"


@seeded
@given(
    st.lists(st.sampled_from(["ha", "ho", "!"]), min_size=1, max_size=9), st.data(), st.booleans()
)
def test_no_poll_or_break_changes_the_text(texts, data, joins):
    def task(count):
        return whole("".join(texts[:count])) if joins else whole(*texts[:count])

    story, sent, known, count = Followed().stream(artifact(text=texts[0])), 1, 1, 1
    while sent < len(texts):
        step = data.draw(st.sampled_from(["chunk", "chunk", "poll", "break"]))
        if step == "chunk":
            story.stream(chunk(texts[sent]))
            sent += 1
        elif step == "poll":  # its answer may be behind the stream, or ahead of it
            count = data.draw(st.integers(count, len(texts)))
            story.poll(task(count))
            known = max(known, count)
        else:
            sent = count = data.draw(st.integers(max(sent, known), len(texts)))
            story.subscribe(task(sent))
        known = max(known, sent)
        assert story.text == "".join(texts[:known])
