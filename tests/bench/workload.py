"""What is sent. A workload is built whole before its clock starts."""

import base64
import itertools
import json
import os
import uuid
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

STATES = ("SUBMITTED", "WORKING", "WORKING", "WORKING", "COMPLETED")
_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
_numbers = itertools.count()


class Delivery(NamedTuple):
    number: int  # The update's, unique in this run of the benchmark.
    body: bytes
    repeat: bool = False


def new_id():
    # Random, as real ids are: ascending ones would spare the indexes their scattered writes.
    return str(uuid.uuid4())


def status(task_id, context_id, state):
    number = next(_numbers)
    message = {
        "messageId": new_id(),
        "role": "ROLE_AGENT",
        "parts": [{"text": f"{number:07} steps are done, and the work goes on."}],
    }
    timestamp = (_EPOCH + timedelta(milliseconds=number)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    event = {
        "taskId": task_id,
        "contextId": context_id,
        "status": {"state": f"TASK_STATE_{state}", "timestamp": timestamp, "message": message},
    }
    return Delivery(number, _encode({"statusUpdate": event}))


def lifecycles(tasks, *, repeats=True, context_id=None):
    """For each task, five status updates in order. Every fourth update is sent twice."""
    for _ in range(tasks):
        task_id, context = new_id(), context_id or new_id()
        deliveries = []
        for state in STATES:
            deliveries.append(delivery := status(task_id, context, state))
            if repeats and delivery.number % 4 == 0:
                deliveries.append(delivery._replace(repeat=True))
        yield deliveries


def stream(chunks, *, file_bytes=0):
    """One task: a file if it is given a size, an artifact in `chunks` chunks, then `completed`."""
    task_id, context_id = new_id(), new_id()
    deliveries = [_file(task_id, context_id, file_bytes)] if file_bytes else []
    for index in range(chunks):
        number = next(_numbers)
        event = {
            "taskId": task_id,
            "contextId": context_id,
            "artifact": {"artifactId": "answer", "parts": [{"text": chunk_text(number)}]},
            "append": index > 0,
            "lastChunk": index == chunks - 1,
        }
        deliveries.append(Delivery(number, _encode({"artifactUpdate": event})))
    return [*deliveries, status(task_id, context_id, "COMPLETED")]


def _file(task_id, context_id, size):
    number = next(_numbers)
    parts = [{"text": chunk_text(number)}, {"raw": base64.b64encode(os.urandom(size)).decode()}]
    artifact = {"artifactId": "file", "parts": parts}
    event = {"taskId": task_id, "contextId": context_id, "artifact": artifact}
    return Delivery(number, _encode({"artifactUpdate": event}))


def growing_snapshots(count):
    """One A2A 0.3 task. Each snapshot repeats the whole text so far, with one more chunk."""
    task_id, context_id, text = new_id(), new_id(), ""
    for _ in range(count):
        number = next(_numbers)
        text += chunk_text(number)
        artifact = {"artifactId": "answer", "parts": [{"kind": "text", "text": text}]}
        task = {"kind": "task", "id": task_id, "contextId": context_id, "artifacts": [artifact]}
        yield Delivery(number, _encode(task | {"status": {"state": "working"}}))


def new_numbers(count):
    """Numbers for updates that an agent will make."""
    return list(itertools.islice(_numbers, count))


def chunk_text(number):
    return f"{number:07} and so on, "


def completed_task(number):
    """A new task, whose answer is `chunk_text(number)`."""
    return {
        "id": new_id(),
        "contextId": new_id(),
        "status": {"state": "TASK_STATE_COMPLETED", "timestamp": datetime.now(UTC).isoformat()},
        "artifacts": [{"artifactId": "answer", "parts": [{"text": chunk_text(number)}]}],
    }


def _encode(value):
    return json.dumps(value, separators=(",", ":")).encode()
