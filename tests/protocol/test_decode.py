import json
from datetime import UTC, datetime

import pytest

from receiver.errors import InvalidPayload
from receiver.protocol.decode import decode
from receiver.protocol.events import to_wire
from receiver.protocol.model import Part
from tests.support import artifact, encode, message, snapshot, status


def with_part(part):
    return {"taskId": "t1", "artifact": {"artifactId": "a", "parts": [{"text": ""}, part]}}


@pytest.mark.parametrize(
    "payload", [status(text="hi", at=1), artifact(append=True), message(), snapshot(at=1)], ids=str
)
def test_wrapped_bare_and_json_rpc_forms_are_one_event(payload):
    (inner,) = payload.values()
    forms = [inner, {"jsonrpc": "2.0", "id": 1, "result": inner}, {"id": "1", "result": payload}]
    assert [decode(encode(form)) for form in forms] == [decode(encode(payload))] * 3


def test_file_parts_of_every_dialect_and_alphabet_are_one_part():
    spellings = [
        {"raw": "+//+aGk=", "filename": "f", "mediaType": "a/b"},
        {"raw": "-__-aGk", "filename": "f", "media_type": "a/b", "text": None, "metadata": {}},
        {"kind": "file", "file": {"bytes": "+//+aGk=", "name": "f", "mimeType": "a/b"}},
    ]
    first, *others = (decode(encode(with_part(part))) for part in spellings)
    assert first.artifact.parts[1].raw == b"\xfb\xff\xfehi"
    assert others == [first, first]
    assert decode(encode(to_wire(first))) == first


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("cancelled", "canceled"),
        ("TASK_STATE_CANCELLED", "canceled"),
        ("InputRequired", "input-required"),
        ("TaskState.auth_required", "auth-required"),
        ("INPUT REQUIRED", "input-required"),
        ("TaskStateCompleted", "completed"),
        ("incomplete", "unknown"),
        (8, "auth-required"),
        (99, "unknown"),
    ],
)
def test_state_spellings(state, expected):
    assert decode(encode({"taskId": "t", "status": {"state": state}})).status.state == expected


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [
        ("2026-05-04t09:00:01.1234569z", datetime(2026, 5, 4, 9, 0, 1, 123456, UTC)),
        ("2026-05-04 11:00:01+02:00", datetime(2026, 5, 4, 9, 0, 1, 0, UTC)),
        ("0001-01-01T00:00:00+05:00", None),
        ("20260504T090001Z", datetime(2026, 5, 4, 9, 0, 1, 0, UTC)),
        ("0001-01-01T00:00:00Z", None),
        ("1970-01-01T00:00:00Z", None),
        ("1777050112345", None),
        ("20260504", None),
        ("yesterday", None),
        (17, None),
    ],
)
def test_timestamps(timestamp, expected):
    body = {"taskId": "t", "status": {"state": 2, "timestamp": timestamp}}
    assert decode(encode(body)).status.timestamp == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b"{", "not JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": 1e999}', "1e999"),
        (b"[" * 100_000, "nested deeper than 100"),
        ([], "must be an object"),
        ({"hello": 1}, "not an A2A update"),
        ({"jsonrpc": "2.0", "error": {"message": "no"}}, "JSON-RPC error"),
        ({"statusUpdate": {"status": {}}}, "statusUpdate.taskId is missing"),
        ({"statusUpdate": {"taskId": "t"}}, "statusUpdate.status is missing"),
        ({"task": {"id": "t", "status": {"state": []}}}, "task.status.state must be"),
        (status("x" * 1025), "taskId is longer than 1024"),
        (status(generation="1.5"), "statusUpdate.generation"),
        (status(generation=2**63), "statusUpdate.generation"),
        ({"message": {"parts": []}}, "message.messageId is missing"),
        ({"taskId": "t", "artifactId": "a", "parts": [{"text": "x"}]}, "messageId is missing"),
        ({"taskId": "t", "artifact": {}}, "artifact.artifactId is missing"),
        ({"taskId": "t", "artifact": {"parts": [], "index": -1}}, "artifact.index must be"),
        ({"jsonrpc": "2.0", "id": "1", "status": {}}, "taskId is missing"),
        (with_part({"raw": "!"}), r"artifact.parts\[1\].raw is not base64"),
        (with_part({"text": 5}), r"artifact.parts\[1\].text must be a string, not a number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(body, cause):
    with pytest.raises(InvalidPayload, match=cause):
        decode(encode(body))


def test_the_depth_limit_is_exact():
    def nested(levels):
        return encode(status(metadata={"a": json.loads("[" * (levels - 3) + "]" * (levels - 3))}))

    assert decode(nested(100)).metadata
    with pytest.raises(InvalidPayload, match="nested"):
        decode(nested(101))


@pytest.mark.parametrize(
    "part",
    [
        {"kind": "file", "text": None, "data": None, "file_url": "https://a.example/b"},
        {"text": "", "file_url": "https://a.example/b"},
        {"root": {"kind": "text", "text": "x"}},
        {"kind": "file", "file": {"name": "a", "mime_type": "a/b", "content": "aGk="}},
        {"kind": "file", "file": {"url": "https://a.example/b"}, "text": "a caption"},
        {"type": "image", "metadata": {"alt": "x"}},
    ],
    ids=str,
)
def test_a_part_without_recognised_content_is_kept_whole_and_counted(part):
    event = decode(encode(with_part(part)))
    assert event.artifact.parts[1] == Part(data=part)
    assert event.corrections.unrecognised_parts == 1


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"data": None}, {"data": None}),
        (
            {"kind": "data", "data": None, "metadata": {"a": 1}},
            {"data": None, "metadata": {"a": 1}},
        ),
        ({"data": False}, {"data": False}),
        ({"kind": "text", "text": "", "metadata": None}, {"text": ""}),
        ({"file": {"bytes": "", "name": "empty"}}, {"raw": "", "filename": "empty"}),
        ({"text": "x", "thought": True}, {"text": "x"}),
        ({"file": {"uri": "u", "mediaType": "a/b"}}, {"url": "u", "mediaType": "a/b"}),
        ({"file": {"uri": "u"}, "text": "caption"}, {"text": "caption", "url": "u"}),
    ],
    ids=str,
)
def test_other_parts_keep_their_content(part, expected):
    assert decode(encode(with_part(part))).artifact.parts[1].to_dict() == expected


def test_the_events_of_a2a_0_1():
    text = [{"type": "text", "text": "x"}]
    chunk = decode(encode({"id": "t", "artifact": {"parts": text, "index": 2, "append": True}}))
    assert (chunk.task_id, chunk.artifact.id, chunk.append) == ("t", "2", True)
    body = {"id": "t", "sessionId": "s", "status": {"state": "completed"}, "final": True}
    assert to_wire(decode(encode(body))) == {
        "statusUpdate": {
            "taskId": "t",
            "contextId": "s",
            "status": {"state": "TASK_STATE_COMPLETED"},
        }
    }


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([{}, {}], {"0": "a", "1": "b"}),
        ([{"index": 5}, {"index": 0}], {"5": "a", "0": "b"}),
        ([{"index": 0}, {"index": 0}], {"0": "a", "0.1": "b"}),
        ([{"index": 0}, {"index": 0, "append": True}, {"index": 1}], {"0": "ab", "1": "c"}),
    ],
)
def test_artifacts_without_ids_do_not_replace_each_other(listed, expected):
    artifacts = [each | {"parts": [{"text": t}]} for each, t in zip(listed, "abc", strict=False)]
    task = decode(encode({"id": "t", "status": {}, "artifacts": artifacts}))
    assert {each.id: each.text for each in task.artifacts} == expected
