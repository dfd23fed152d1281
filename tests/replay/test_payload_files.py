import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from receiver.errors import SetupError
from receiver.replay.files import find_files, read_paths
from tests.support import artifact, status

BODIES = [status("a", text="Zürich \u2028 😀"), artifact("a", '}\n{ ] "data: x"'), status("b")]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]
PRETTY = [json.dumps(body, ensure_ascii=False, indent=2) for body in BODIES]
FORMS = {
    "lines": "\n".join(LINES) + "\n",
    "blank lines": "\n \n" + "\n\n\t\n".join(LINES),
    "no separator": "".join(LINES),
    "commas": ",\n".join(LINES) + ",\n",
    "pretty": "\n".join(PRETTY),
    "annotated": "# note\n```json\n" + "\n".join(PRETTY).replace("{\n", "{\n // why\n") + "\n```",
    "array": json.dumps(BODIES),
    "pretty array": json.dumps(BODIES, indent=4),
    "unindented array": json.dumps(BODIES, indent=0),
    "concatenated files": "\ufeff".join(line + "\n" for line in LINES),
    "event stream": ": ping\n\nretry: 5\n"
    + "".join(f"id: 1\nevent: message\ndata: {line}\n\n" for line in LINES)
    + "data: [DONE]\n",
    "events over lines": "".join("data:" + t.replace("\n", "\ndata:") + "\n\n" for t in PRETTY),
    "log": "starting on {host} with [2] workers\n"
    + "".join(f"2026-05-04 09:00:00,1 INFO [main] got: {line} (3 ms)\nidle\n" for line in LINES),
    "pretty log": "".join(f"[09:00:00] Received: {text}\n" for text in PRETTY),
    "log with tags": "".join(f"{{main}} got {line}\n" for line in LINES),
    "printed events": "".join(f"event: {line}\n" for line in LINES),
    "logged array": f"batch: {json.dumps(BODIES)}\n",
    "colours": "\n".join(PRETTY).replace('"taskId"', '\x1b[34;1m"taskId"\x1b[0m'),
    "curl": "$ curl -i -N localhost\nHTTP/1.1 200 OK\ncontent-type: text/event-stream\n\n"
    + 'event: ping\ndata: {"at": 1}\n\ndata: {}\n\ndata: {"type": "ping"}\n\ndata: ping\n\n'
    + "".join(f"data: {line}\n\n" for line in LINES),
    "recorded text": "\n".join(json.dumps({"headers": {}, "body": line}) for line in LINES),
    "recorded objects": json.dumps([{"headers": {}, "body": body} for body in BODIES], indent=1),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_paths([path]))

    return read


def outcome(entries):
    """Each body, or the line of a problem."""
    return [int(e.place.split(":")[-1]) if e.problem else json.loads(e.body) for e in entries]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_encoding_gives_the_same_bodies(read, form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for newline in ("\n", "\r\n", "\r"):
            content = FORMS[form].replace("\n", newline).encode(encoding)
            assert outcome(read(content)) == BODIES, (encoding, newline)


def test_entries_know_their_first_line(read):
    entries = read(f"\n{PRETTY[2]}\n\n{LINES[0]}\n")
    assert [e.place.split(":")[-1] for e in entries] == ["2", str(PRETTY[2].count("\n") + 4)]


def test_a_line_cut_anywhere_costs_only_itself(read):
    for length in range(1, len(LINES[1])):
        entries = read("\n".join([LINES[0], LINES[1][:length], LINES[2], LINES[0]]))
        assert outcome(entries) == [BODIES[0], 2, BODIES[2], BODIES[0]], length


def test_a_broken_body_in_a_pretty_array_costs_only_itself(read):
    text = json.dumps(BODIES, indent=2).replace('"append": false', '"append": nope')
    first, broken, last = read(text)
    assert outcome([first, last]) == [BODIES[0], BODIES[2]]
    assert f"line {text[: text.index('nope')].count(chr(10)) + 1}, column 17" in broken.problem


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (b"{Hello", "not valid JSON"),
        (b"09:00 got {'taskId': 't'}", "json.dumps"),
        (b'09:00 got {"taskId": "t", "status": {"state": nope}}', "line 2, column 47"),
        (b'{"text": "Z\xfcrich"}', "not UTF-8"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"a": ' + b"1" * 5000 + b"}", "number is too long"),
        (b'{"body": 3}', "$.body"),
        (b'{"body": "{}", "headers": [1]}', "$.headers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_explained(read, bad, problem):
    entries = read(b"\n".join([LINES[0].encode(), bad, LINES[2].encode()]))
    assert outcome(entries) == [BODIES[0], 2, BODIES[2]]
    assert problem in entries[1].problem


def test_files_that_are_cut_short_are_reported(read):
    assert "cut short" in read(f"[{LINES[0]},\n")[-1].problem
    assert "ends inside it" in read(PRETTY[0][:-1])[-1].problem
    assert "UTF-16" in read(FORMS["lines"].encode("utf-16")[:-1])[-1].problem


def test_a_recording_brings_its_headers_source_and_ref(read):
    headers = {"Idempotency-Key": ["k"], "Content-Length": 3}
    recording = {"headers": headers, "body": '{"taskId": "\ud83d"}', "source": "s", "ref": "r"}
    [entry] = read(json.dumps(recording))
    assert entry.headers == {"idempotency-key": "k", "content-length": "3"}
    assert (json.loads(entry.body), entry.source, entry.ref) == ({"taskId": "\ud83d"}, "s", "r")


@pytest.mark.parametrize(
    "headers",
    [[{"name": "A", "value": "1"}], [{"key": "A", "value": "1"}], [["A", "1"]], {"A": 1}],
)
def test_headers_as_tools_save_them(read, headers):
    [entry] = read(json.dumps({"headers": headers, "body": BODIES[2]}))
    assert entry.headers == {"a": "1"}


def test_a_broken_line_of_a_log_costs_only_itself(read):
    for texts in (LINES, PRETTY):
        broken = texts[1].replace('"append"', "append")
        entries = read("".join(f"[09:00] got {text}\n" for text in (texts[0], broken, texts[2])))
        assert outcome(entries) == [BODIES[0], texts[0].count("\n") + 2, BODIES[2]]


def test_gzip_is_read_whatever_the_name_and_its_damage_is_reported(read):
    packed = gzip.compress(FORMS["log"].encode("utf-16"))
    assert outcome(read(packed)) == BODIES
    for damaged in (packed[:-20], packed[:12] + b"\xff" * 9 + packed[21:], packed[:-1] + b"x"):
        assert "gzip file that is damaged" in read(damaged)[-1].problem


@pytest.mark.parametrize(
    ("content", "found"),
    [
        ("id,state\n1,done\n2,done\n", "only 3 lines of other text"),
        ("<style>\nbody {\n  color: red\n}\np {\n}\n</style>", "2 entries"),
        ('{"level": "info"}\n' * 50, "50 entries, of which the first is not an A2A update"),
        (
            '{"name": "app", "version": 1}',
            "which is not an A2A update but an object with the fields",
        ),
        ("got {'taskId': 't'}\n" * 3, "json.dumps"),
        (bytes(range(128, 256)), "only 1 line of"),
    ],
)
def test_a_file_without_updates_gets_one_message(read, content, found):
    [entry] = read(content)
    assert "expected JSON objects" in entry.problem
    assert found in entry.problem


@pytest.mark.parametrize("content", ["", "\n \n", "[]", "[\n]\n", "# nothing yet\n", "\ufeff"])
def test_an_empty_file_is_no_problem(read, content):
    assert read(content) == []


def test_other_json_before_the_first_update_is_refused_in_its_place(read):
    assert outcome(read(f'{{"a": 1}}\n{{"b": 2}}\n{LINES[0]}')) == [1, 2, BODIES[0]]


def test_a_folder_goes_in_natural_order(tmp_path):
    names = ["1.json", "1-b.json", "2.JSON", "10.Jsonl", "a2/9.sse", "A10/1.json", "b.json"]
    names += ["c.jsonl.gz", "d.log"]
    for name in [*names, "README.md", "e.tar.gz", "._1.json", ".git/x.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files([tmp_path]) == [tmp_path / name for name in names]


def test_a_folder_without_payload_files_is_an_error(tmp_path):
    with pytest.raises(SetupError, match="no payload files"):
        find_files([tmp_path])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*'{}[],:"\\\n\r \0é1', "data:", "\ufeff", '"body"', PRETTY[2]])))
def test_any_text_is_read_to_its_end(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any-text"
    path.write_bytes(("\n\n" + "".join(pieces) + f"\n{LINES[0]}" * 2).encode())
    *_, last = (entry for entry in read_paths([path]) if not entry.problem)
    assert last.body == LINES[0].encode()
