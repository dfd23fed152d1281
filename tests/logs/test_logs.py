"""In a process of their own, since configuring logging is global."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from datetime import datetime

from receiver import logs
from tests.support import environment

HOSTILE = "a\x1b[2J\x9b\0\nb"

PROGRAM = f"""
import logging, structlog
from receiver import logs

logs.configure("info")
log = structlog.get_logger()
log.debug("hidden")
logging.getLogger("httpx").info("hidden")
log.info("delivery.accepted", task={HOSTILE!r}, attempt=1)
log.info("half", task="\\ud83d", odd=object())
logging.getLogger("mine").warning("%d%%", 100)
try:
    password = "hunter" + "2"
    raise ValueError({HOSTILE!r})
except ValueError:
    log.exception("run.failed")
"""


def run(stderr):
    command = [sys.executable, "-c", PROGRAM]
    env = environment({"NO_COLOR": "1"})
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=env, timeout=60)
    assert done.stdout == b""
    return done


def test_off_a_terminal_each_event_is_a_line_of_ascii_json():
    text = run(subprocess.PIPE).stderr.decode("ascii")
    accepted, half, foreign, failed = map(json.loads, text.splitlines())
    assert accepted.pop("timestamp").endswith("Z")
    assert accepted == {
        "event": "delivery.accepted",
        "level": "info",
        "task": HOSTILE,
        "attempt": 1,
    }
    assert half["task"] == "\ud83d"
    assert (foreign["event"], foreign["logger"], foreign["level"]) == ("100%", "mine", "warning")
    assert "ValueError" in failed["exception"]
    assert "hunter2" not in text


def test_on_a_terminal_events_are_readable_and_cannot_drive_it():
    ours, theirs = pty.openpty()
    run(theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends it with EIO
        while piece := terminal.read(4096):
            shown += piece
    lines = shown.decode().split("\r\n")
    assert lines[0].split()[1:] == [
        "[info",
        "]",
        "delivery.accepted",
        r"task=a\x1b[2J\x9b\x00\nb",
        "attempt=1",
    ]
    assert all(line.isprintable() for line in lines)
    assert "    Traceback (most recent call last):" in lines
    assert b"hunter2" not in shown


def test_a_log_that_cannot_be_written_raises_nothing():
    ours, theirs = os.pipe()
    os.close(ours)
    with open(theirs, "wb") as broken:
        assert run(broken).returncode == 0


UNCONFIGURED_HOST = """
import asyncio, os, httpx
from receiver import Receiver

app, handled = Receiver(), asyncio.Event()

@app.on_status()
async def handle(run):
    run.log.info("handled")
    handled.set()

async def broken_middleware(scope, receive, send):
    async def fail():
        raise RuntimeError("too large for the host")
    await app.asgi(scope, fail, send)

async def main():
    async with app.running():
        for asgi in (broken_middleware, app.asgi):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(asgi)) as http:
                await http.post(
                    "http://localhost/push",
                    content=rb'{"taskId": "t\\ud83d\\u001b[2J", "status": {"state": 3}}',
                    headers={"X-A2A-Notification-Token": os.environ["RECEIVER_TOKEN"]},
                )
        await handled.wait()

asyncio.run(main())
"""


def test_a_host_without_logging_shows_no_credential_and_no_raw_id(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", UNCONFIGURED_HOST],
        cwd=tmp_path,
        env=environment({"RECEIVER_TOKEN": "hunter2"}),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout == ""
    for shown in ("RuntimeError: too large", "handled", "run.succeeded", r"t\ud83d\x1b[2J"):
        assert shown in done.stderr
    assert "hunter2" not in done.stderr


def test_an_exception_that_cannot_be_formatted_is_still_logged(capsys):
    class Odd(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    logs.log.error("run.failed", cause=Odd())
    assert "Odd" in capsys.readouterr().err


def test_a_direct_info_line_is_what_structlog_would_have_written():
    program = f"""
from receiver import logs

for direct in (False, True):
    logs.configure("info", direct=direct)
    for task in ({HOSTILE!r}, "\\ud83d", None):
        logs.log.info("delivery.accepted", task=task, attempt=1)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, env=environment(), timeout=60)
    events = [json.loads(line) for line in done.stderr.decode("ascii").splitlines()]
    times = [datetime.fromisoformat(event.pop("timestamp")) for event in events]
    assert (len(events), events[:3], times) == (6, events[3:], sorted(times))
