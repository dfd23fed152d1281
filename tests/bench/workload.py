"""What is sent. A workload is built whole before its clock starts."""

import itertools
import json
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


def stream(chunks):
    """One task: an artifact in `chunks` chunks, then `completed`."""
    task_id, context_id = new_id(), new_id()
    deliveries = []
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


def chunk_text(number):
    return f"{number:07} and so on, "


def _encode(value):
    return json.dumps(value, separators=(",", ":")).encode()
