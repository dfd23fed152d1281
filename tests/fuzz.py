"""Push mutated bodies to a real sidecar: `python -m tests.fuzz COUNT [SEED [LEDGER]]`.

None may get a 5xx, end the process or fail a handler, and the valid deliveries that share their
commits must all be accepted.
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.server.forked import Forked
from tests.support import DATA, eventually, status
from tests.webhook.wire import Wire, request

CONNECTIONS = 16

HANDLERS = """
    import json
    from receiver import Receiver

    app = Receiver()

    @app.on_update()
    async def read_everything(update, task):
        whole = task and [task.text, task.to_dict()]
        json.dumps([update.text, update.to_dict(), whole], allow_nan=False)
"""

ODD_VALUES = [
    *(None, True, False, 0, -1, 3, 1.5, -0.0, 1e308, 2**63, -(2**63) - 1, 10**400),
    *(float("nan"), float("inf"), "NaN", "1e999", "9" * 5000, "-1", "²"),
    *("", " ", "\0", "a\0b", "\ud83d", "\ude00", "\\u0000", "😀", "\x1b[2J", "'; --", "x" * 1025),
    *("0000-00-00T00:00:00Z", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.9999999-23:59"),
    *("completed", "cancelled", "TASK_STATE_INPUT_REQUIRED", "task", "file", "data", "====", "-_"),
    *([], {}, [None], [[]], [{}], {"": None}, {"\0\ud83d": "\0"}, {"n": 10**400}),
    *(json.loads("[" * depth + "]" * depth) for depth in (90, 96, 101)),
]
FIELDS = [
    *("kind", "id", "taskId", "task_id", "contextId", "messageId", "artifactId", "generation"),
    *("metadata", "timestamp", "state", "status", "message", "append", "lastChunk", "artifacts"),
    *("history", "parts", "text", "raw", "url", "data", "file", "bytes", "role", "name", "result"),
    *("index", "final", "update", "content", "sessionId", "mediaType", "uri"),
]
ODD_BYTES = [b"\0", b"\xff", b"\xed\xa0\xbd", b"\xef\xbb\xbf", b"\\ud83d", b"\\", b'"', b"1e999"]


def streams():
    """Each sample file's bodies, and the id of its task."""
    for path in sorted(DATA.glob("*/*.jsonl")):
        entries = [json.loads(line) for line in path.read_bytes().splitlines()]
        bodies = [entry.get("body") or json.dumps(entry) for entry in entries]
        fields = dict(
            reversed([(key, parent[key]) for parent, key in places(json.loads(bodies[0]))])
        )
        yield bodies, fields.get("taskId") or fields.get("task_id") or fields["id"]


def places(value):
    """Every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate_value(rng, body):
    value = json.loads(body)
    for _ in range(rng.randint(1, 3)):
        if not (everywhere := list(places(value))):
            break
        parent, key = rng.choice(everywhere)
        other, other_key = rng.choice(everywhere)
        new = rng.choice(ODD_VALUES) if rng.random() < 0.8 else other[other_key]
        new = json.loads(json.dumps(new))
        how = rng.random()
        if how < 0.15:
            del parent[key]
        elif how < 0.6:
            parent[key] = new
        elif isinstance(parent, dict):
            parent[rng.choice(FIELDS)] = new
        else:
            parent.append(parent[key])
    return json.dumps(value).encode()


def mutate_bytes(rng, body):
    data = bytearray(body.encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        choices = [b"", rng.randbytes(1), rng.choice(ODD_BYTES), data[at : at + 40] * 2]
        data[at : at + rng.choice([0, 1, 1, 10])] = rng.choice(choices)
    return bytes(data)


def mutated_bodies(rng):
    """Whole streams under fresh task ids, so that mutations meet tasks at every stage."""
    samples = list(streams())
    while True:
        bodies, task_id = rng.choice(samples)
        fresh = f"{rng.getrandbits(64):x}"
        for body in bodies:
            mutate = mutate_value if rng.random() < 0.8 else mutate_bytes
            yield mutate(rng, body.replace(task_id, fresh))


def push_many(port, count, seed):
    rng = random.Random(seed)
    answers = Counter()
    with Wire(port, timeout=60) as wire:
        for number, body in zip(range(count), mutated_bodies(rng), strict=False):
            key = [f"Idempotency-Key: {seed}-{number // 2}"] if rng.random() < 0.1 else []
            reply = wire.ask(request(body, *key))
            assert reply.status in (200, 202, 400, 422), (reply, body)
            assert reply.json()
            answers[reply.status] += 1
            if number % 20 == 0:
                valid = wire.ask(request(status(f"valid-{seed}-{number}")))
                assert valid.status == 202, valid
    return answers


def fuzz(folder, count, seed=0, ledger=None):
    """How many of the mutated bodies got each answer."""
    with Forked(folder, HANDLERS, ledger=ledger) as sidecar:
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            jobs = [
                pool.submit(
                    push_many, sidecar.port, len(range(n, count, CONNECTIONS)), f"{seed}.{n}"
                )
                for n in range(CONNECTIONS)
            ]
            answers = sum((job.result() for job in jobs), Counter())

        def finished_runs():
            runs = sidecar.json("status")["runs"]
            assert runs["retrying"] == 0, sidecar.cli("runs", "--run-state", "retrying").stdout
            return runs["succeeded"] == sum(runs.values())

        eventually(finished_runs, timeout=300)
        assert sidecar.http.get("/readyz").status_code == 200
        assert sidecar.stop() == 0
        assert "Traceback" not in sidecar.output
    return answers


def main(count="100000", seed="0", ledger=None):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        answers = fuzz(folder, int(count), seed, ledger)
    print(f"{answers.total():,} mutated bodies, seed {seed}, in {time.monotonic() - began:.0f} s")
    for code, times in sorted(answers.items()):
        print(f"  {code}: {times:,}")
    print("No 5xx, no crash, no failed run, and every valid delivery among them was accepted.")


if __name__ == "__main__":
    main(*sys.argv[1:])
