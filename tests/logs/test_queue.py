"""Logs whose reader is slow, gone or shared."""

import json
import os
import subprocess
import sys

from tests.support import environment

PRELUDE = "import os, sys\nfrom receiver import logs\nlogs.configure()\n"


def start(program, **streams):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + program], env=environment(), **streams)


def test_lines_that_nobody_reads_are_dropped_counted_and_reported():
    program = """
for number in range(3000):
    logs.log.info("filler", number=number, text="x" * 4000)
print(logs.dropped_lines(), flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(program, **pipes) as process:
        dropped = int(process.stdout.readline())
        numbers, reported = [], 0
        while len(numbers) + reported < 3000:
            event = json.loads(process.stderr.readline())
            if event["event"] == "log.dropped":
                reported += event["lines"]
            else:
                numbers.append(event["number"])
    assert reported == dropped > 0
    assert numbers == sorted(numbers)


def test_a_process_exits_although_nobody_reads_its_log():
    program = "logs.queue._FLUSH_TIMEOUT = 0.1\n"
    program += "for _ in range(500): logs.log.info('filler', text='x' * 1000)"
    with start(program, stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0


def test_processes_that_share_a_pipe_write_whole_lines_and_all_of_them():
    longest = 100_000 if sys.platform == "linux" else 300  # macOS cannot lock a pipe
    program = f"""
print(flush=True)
sys.stdin.read()
for number in range(200):
    logs.log.info("line", pid=os.getpid(), text="x" * ({longest} if number % 5 else 10) )
    if number % 20 == 0:
        logs.flush()
"""
    ours, theirs = os.pipe()
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs}
    with start(program, **streams) as one, start(program, **streams) as other:
        os.close(theirs)
        for process in (one, other):
            process.stdout.readline()
        for process in (one, other):
            process.stdin.close()
        with open(ours, "rb") as pipe:
            writers = [json.loads(line)["pid"] for line in pipe]
    assert (writers.count(one.pid), writers.count(other.pid)) == (200, 200)


def test_a_forked_child_logs_its_own_lines_and_not_its_parents():
    program = """
logs.log.info("before")
if os.fork() == 0:
    logs.log.info("child")
    os._exit(0)
os.wait()
"""
    with start(program, stderr=subprocess.PIPE) as process:
        lines = [line for line in process.stderr if line.startswith(b"{")]
    assert sorted(json.loads(line)["event"] for line in lines) == ["before", "child"]


def test_a_new_level_applies_to_a_log_that_is_in_use():
    program = """
for level in ("warning", "info"):
    logs.configure(level)
    logs.log.info(f"at {level}")
"""
    with start(program, stderr=subprocess.PIPE) as process:
        assert [json.loads(line)["event"] for line in process.stderr] == ["at info"]
