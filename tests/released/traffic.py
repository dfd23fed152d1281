"""The deliveries that fill the released ledger, and those that follow the upgrade."""

import gzip
import json

from tests.support import artifact, message, snapshot, status

UPGRADE = object()  # in a task's story, the point at which the new version takes over
RECORDINGS = (
    "js-1.3.0-multiturn",
    "python-0.3.26-chunks",
    "python-0.3.26-notimestamp",
    "python-1.4.1-parts",
)


def delivery(body, *, source="default", key=None, token=None, reported=False):
    """`token` names a one-task token. `reported` marks an input from a bug report."""
    text = body if isinstance(body, str) else json.dumps(body)
    return {"body": text, "source": source, "key": key, "token": token, "reported": reported}


def chunk(task, text, **fields):
    return artifact(task, text, append=True, **fields)


def streamed(task, state, texts, *, users=0, **fields):
    """A snapshot with one artifact of several parts, and `users` messages from the user."""
    history = [message(f"u{n}", f"turn {n}", role="ROLE_USER")["message"] for n in range(users)]
    body = snapshot(task, state, history=history, **fields)
    if texts:
        body["task"]["artifacts"] = [{"artifactId": "a", "parts": [{"text": t} for t in texts]}]
    return body


SPOOLED = [
    delivery(artifact("spooled", "Pay "), key="spooled-1"),
    delivery(chunk("spooled", "100"), key="spooled-2"),
    delivery(chunk("spooled", "100"), key="spooled-2"),
    delivery(status("spooled", "completed", at=1)),
    delivery(status("spooled-with-token", "completed", at=1), token="unbound"),
]


def stories():
    """What comes after UPGRADE depends on what the ledger remembers of what came before."""
    task = "mid-stream"
    yield [
        status(task, "working", at=1, text="Café ✓"),
        artifact(task, "draft"),
        artifact(task, "ha"),
        chunk(task, "ho"),
        chunk(task, "ho"),
        UPGRADE,
        artifact(task, "ha"),
        chunk(task, "ho"),
        streamed(task, "working", ["ha", "ho", "ho", "ho", "hi"], at=2),
        chunk(task, "!", last=True),
        status(task, "completed", at=3),
    ]
    task = "closed-stream"
    yield [
        artifact(task, "one"),
        chunk(task, "two"),
        chunk(task, "three", last=True),
        UPGRADE,
        chunk(task, "two"),
        status(task, "completed", at=3),
    ]
    task = "numbered"
    yield [
        artifact(task, "old", generation=2),
        artifact(task, "A", generation=10),
        chunk(task, "C", generation=14),
        status(task, "working", text="seventeen", generation=17),
        artifact(task, "other", artifact_id="b", generation=20),
        UPGRADE,
        chunk(task, "superseded", generation=8),
        chunk(task, "B", generation=12),
        status(task, "working", text="sixteen", generation=16),
        status(task, "working", text="eighteen", generation=18),
        streamed(task, "working", ["older"], generation=19),
        streamed(task, "working", ["A", "B", "C", "D"], generation=21, at=5),
    ]
    task = "numbered-snapshot"
    yield [
        artifact(task, "A", generation=3),
        chunk(task, "B", generation=5),
        streamed(task, "working", ["A", "B"], generation=9),
        UPGRADE,
        chunk(task, "covered", generation=7),
        chunk(task, "C", generation=11),
    ]
    task = "numbered-late-start"
    yield [
        chunk(task, "B", generation=6),
        chunk(task, "C", generation=7),
        UPGRADE,
        artifact(task, "A", generation=5),
        streamed(task, "working", ["A", "B", "C", "D"], generation=8),
    ]
    task = "second-draft"
    yield [
        artifact(task, "Dear "),
        chunk(task, "Ann"),
        status(task, "input-required", at=2, text="Good?"),
        status(task, "working", at=3),
        UPGRADE,
        status(task, "working", at=1),
        artifact(task, "Dear "),
        chunk(task, "Bob"),
    ]
    task = "snapshots"
    yield [
        streamed(task, "working", [], users=1, at=1, metadata={"step": 1}),
        streamed(task, "working", ["A", "B", "B", "B"], users=3, at=5, metadata={"step": 5}),
        UPGRADE,
        streamed(task, "working", ["X"], users=2, at=3, metadata={"step": 3}),
        chunk(task, "B"),
        chunk(task, "B"),
        chunk(task, "B"),
        chunk(task, "B"),
        streamed(task, "completed", ["A", "B", "B", "B", "B"], users=4, at=9),
    ]
    task = "snapshot-then-chunks"
    yield [
        artifact(task, "A"),
        streamed(task, "working", ["A", "B", "B", "B"], at=1),
        chunk(task, "C"),
        UPGRADE,
        chunk(task, "B"),
    ]
    task = "bare-questions"
    yield [
        status(task, "working"),
        streamed(task, "input-required", [], users=3),
        UPGRADE,
        streamed(task, "input-required", [], users=3),
        streamed(task, "input-required", [], users=4),
        status(task, "working"),
    ]
    task = "bare-with-metadata"
    yield [
        status(task, "working", metadata={"percent": 10}),
        UPGRADE,
        status(task, "working", metadata={"percent": 10}),
        status(task, "working"),
    ]
    task = "answered-question"
    yield [
        status(task, "working", at=1),
        status(task, "input-required", text="Which?", metadata={"form": 1}),
        UPGRADE,
        streamed(task, "input-required", [], users=2),
    ]
    task = "status-with-metadata"
    yield [
        artifact(task, "draft"),
        status(task, "working", text="writing", metadata={"percent": 10}),
        UPGRADE,
        streamed(task, "working", ["rewritten"], text="writing"),
    ]
    task = "final-content"
    yield [
        streamed(task, "completed", ["all", "of it"], at=4),
        UPGRADE,
        chunk(task, "late"),
        status(task, "working", at=2),
        status(task, "completed", at=8),
    ]
    task = "growing-text"  # Long texts that begin alike are stored as differences.
    drafts = [
        status(task, "working", at=n, text="All work and no play. " * 40 * n) for n in (1, 2, 3)
    ]
    yield [*drafts[:2], UPGRADE, drafts[1], drafts[2]]
    task = "messages"
    yield [
        message("m1", "with a task", taskId=task),
        message("m2", "without a task"),
        status("odd \x00 id \\ \ud83d", "auth-required", at=1),
        UPGRADE,
        status(task, "failed", at=2, text="sorry"),
    ]
    task = "collapsed"
    retried = [artifact(task, "A"), chunk(task, "B"), chunk(task, "C")]
    yield [
        *(delivery(body, source="retrying") for body in retried),
        UPGRADE,
        *(delivery(chunk(task, text), source="retrying") for text in "CB"),
    ]
    task = "keyed"
    yield [
        delivery(artifact(task, "ha"), key="keyed-1"),
        delivery(chunk(task, "ha"), key="keyed-2"),
        delivery(chunk(task, "ha"), key="keyed-3"),
        delivery(chunk(task, "refused"), key="keyed-3"),
        UPGRADE,
        delivery(chunk(task, "ha"), key="keyed-2"),
        delivery(chunk(task, "other content"), key="keyed-1"),
        delivery(chunk(task, "ha"), key="keyed-4"),
    ]
    task = "signed"  # With both headers, the released version stored the Idempotency-Key.
    signed = [
        delivery(body, source="signed", key=f"unsigned-{n}") | {"webhook-id": f"signed-{n}"}
        for n, body in enumerate([artifact(task, "ha"), chunk(task, "ha"), chunk(task, "ha")])
    ]
    yield [*signed[:2], UPGRADE, signed[1], signed[2], signed[2]]
    yield [
        delivery(status("with-token", "working", at=1), token="bound"),
        delivery("not JSON", token="bound", key="keyed-9"),
        UPGRADE,
        delivery(status("another-task", "working", at=1), token="bound"),
        delivery(status("with-token", "completed", at=2), token="bound"),
        delivery(status("first-use", "completed", at=2), token="unbound"),
        delivery(status("second-use", "completed", at=2), token="unbound"),
    ]


def recorded(data):
    """The released tests' own cases and some of their recordings, each cut in the middle."""
    paths = sorted((data / "cases").glob("*.jsonl"))
    paths += [data / "recordings" / f"{name}.jsonl" for name in RECORDINGS]
    for path in paths:
        story = [_from_entry(entry) for entry in _json_objects(path)]
        story.insert((len(story) + 1) // 2, UPGRADE)
        yield story


def reported(folder):
    """Inputs from bug reports. Later versions read them better, so their digests may differ."""
    for path in sorted(folder.iterdir()):
        if path.name != "expected.json":
            story = [_from_entry(entry, reported=True) for entry in _json_objects(path)]
            yield [*story, UPGRADE]
            if path.name.startswith("part-"):  # once more, as a task that has not ended
                body = story[0]["body"].replace(path.stem, f"{path.stem}-open")
                yield [delivery(body, reported=True), UPGRADE]


def before_and_after(all_stories):
    """The deliveries before the upgrade, and those after it."""
    before, after = [], []
    for story in all_stories:
        cut = story.index(UPGRADE)
        steps = [step if step is UPGRADE or "body" in step else delivery(step) for step in story]
        before += steps[:cut]
        after += steps[cut + 1 :]
    return before, after


def _from_entry(entry, **options):
    headers = entry.get("headers")
    named = {name.lower(): v for name, v in headers.items()} if isinstance(headers, dict) else {}
    key = named.get("idempotency-key") or named.get("webhook-id")
    return delivery(entry.get("body", entry), key=key, **options)


def _json_objects(path):
    """The JSON objects in a file, whatever text lies between them."""
    content = path.read_bytes()
    text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
    end = 0
    while (start := text.find("{", end)) >= 0:
        entry, end = json.JSONDecoder().raw_decode(text, start)
        yield entry
