"""A task that began in the first ledger format keeps its duplicates, and takes new updates."""

from msgspec.structs import replace

from receiver.dedupe import Delivery, Known, decide
from receiver.dedupe.keys import identify
from receiver.dedupe.state import InHistory
from receiver.protocol.decode import read_event
from receiver.protocol.fields import Reading
from tests.dedupe.story import Story, bare, whole
from tests.support import message, snapshot, status


def upgraded(*payloads):
    """As the first format recorded these: read without the corrections, and with fewer records."""
    story = Story()
    for payload in payloads:
        event = read_event(payload, Reading(1024, correct=False))
        versions = identify("s", event)
        changes = decide(story.known, Delivery("s", event, versions))
        if versions.message_key:
            del changes.facts[versions.content]
        story.known.apply(changes)
    facts = {
        key: InHistory(position=fact.position) if isinstance(fact, InHistory) else fact
        for key, fact in story.known.facts.items()
    }
    state = replace(story.known.state, first_format_seq=None)
    story.known = Known(state, facts, complete=True, events=story.known.events)
    return story


def test_a_message_is_told_from_another_with_its_id_by_the_stored_payload():
    first, second = (message("m", text, taskId="t1") for text in "ab")
    story = upgraded(first)
    for payload in (second, first, second):
        story.hear(payload)
    assert (story.messages, story.known.state.history_length) == (["b"], 2)


def test_an_ended_task_takes_no_second_answer():
    story = upgraded(message("m", "a", taskId="t1"), status(text="one"))
    for payload in (status(text="one"), status(text="two"), message("m", "b", taskId="t1")):
        assert story.hear(payload) == []


def test_a_misread_question_is_not_asked_again_when_its_snapshot_has_other_news():
    question = {"state": "input-required", "at": "0001-01-01T00:00:00Z", "text": "Which?"}
    story = upgraded(whole("a", **question))
    story.hear(whole("a", "b", **question))
    assert ([new.event.artifact.text for new in story.updates], story.statuses) == (["b"], [])


def test_asking_the_agent_mends_a_state_that_was_unknown():
    task = snapshot(at=1)
    task["task"]["status"]["state"] = "InputRequired"
    story = upgraded(task)
    assert story.hear(task) == []
    story.hear(task, as_of=1)
    assert story.statuses == ["input-required"]


def test_the_earlier_reading_hides_nothing_that_came_after_the_upgrade():
    story = upgraded(bare("submitted"))
    story.hear(bare("working"))
    worded = bare("working")
    worded["statusUpdate"]["status"]["update"] = message()["message"]
    assert len(story.hear(worded)) == 1
