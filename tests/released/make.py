"""`python -m tests.released.make` writes the latest release's fixtures by running its commit.

The files are committed and must not be written again to make a test pass. Run this only to pin
something more. It needs this repository's history and PostgreSQL's programs.
"""

import argparse
import asyncio
import fcntl
import gzip
import hashlib
import json
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.postgres import Cluster, find_programs
from tests.released import interface, source, traffic
from tests.released.agent import running_agent
from tests.released.project import LATEST, Project, push, restore_sqlite, wait_for_runs
from tests.support import DATA


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reported", type=Path, default=DATA / "reported", metavar="FOLDER")
    parser.add_argument("--only", choices=["ledger", "interface"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, running_agent() as agent:
        paths = ("receiver", "tests/data", "handlers", "samples", "docs", "README.md")
        code = source.export(Path(scratch), *paths, commit=source.COMMITS[LATEST.name])
        LATEST.mkdir(exist_ok=True)
        sys.path.insert(0, str(code))

        def project(empty=False):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            ledger = str(folder / "receiver.db") if empty else restore_sqlite(folder)
            return Project(folder, ledger, agent, env={"PYTHONPATH": code})

        if options.only != "interface":
            pin_ledger(project, code, options.reported)
        if options.only != "ledger":
            pin_program(project(empty=True), code)
            with Cluster(find_programs()) as cluster:
                described = interface.describe(project, code, cluster.create_database())
            (LATEST / "interface.json").write_text(json.dumps(described, indent=1) + "\n")


def pin_ledger(project, code, reported):
    from tests.released import history  # it imports `receiver`, which is now the released one

    before, after = traffic.before_and_after(
        [*traffic.stories(), *traffic.recorded(code / "tests/data"), *traffic.reported(reported)]
    )
    original = project(empty=True)
    before, tokens, sent = history.write(original, before)
    save_sqlite(original.ledger)
    save_postgresql(project())
    original.agent.tasks.clear()

    reading = project()
    reports = reading.reports()
    names = [[row["source"], row["task_id"]] for row in reports["tasks"] if row["task_id"]]
    names += [["default", "first-use"], ["default", "second-use"], ["default", "another-task"]]
    expected = {
        "migrations": {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in sorted(code.glob("receiver/**/0*_*.sql"))
        },
        "tokens": tokens,
        "sent": sent,
        "names": names,
        "reports": reports,
        "tasks": asyncio.run(reading.tasks(names)),
        "before": redeliver(project, before, tokens),
    }

    upgraded = project()
    with upgraded.sidecar() as sidecar:
        wait_for_runs(sidecar)
        expected["unfinished calls"] = upgraded.calls()
        (upgraded.folder / "calls.jsonl").unlink()
        expected["run states"] = {run["id"]: run["state"] for run in upgraded.json("runs")}
        expected["after"] = [each | {"answer": push(sidecar, each, tokens)} for each in after]
        wait_for_runs(sidecar)
    expected["later calls"] = upgraded.calls()
    expected["later tasks"] = asyncio.run(upgraded.tasks(names))
    save_spool(project(), tokens)
    text = json.dumps(expected, indent=1)
    (LATEST / "expected.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def redeliver(project, deliveries, tokens):
    """Give `again` to each delivery that is a duplicate when it is pushed once more.

    The others were refused, or are repeats that cannot be told from a new chunk or turn.
    """
    duplicates = deliveries
    while True:
        with project().sidecar() as sidecar:
            answers = [push(sidecar, each, tokens) for each in duplicates]
        pairs = list(zip(duplicates, answers, strict=True))
        if all(code == 200 for code, _ in answers):
            for each, answer in pairs:
                each["again"] = answer
            return deliveries
        duplicates = [each for each, (code, _) in pairs if code == 200]


def save_spool(project, tokens):
    """Push while the ledger is locked, and end the sidecar before it is free again."""
    with project.sidecar() as sidecar, open(f"{project.ledger}-write.lock") as lock:
        wait_for_runs(sidecar)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for each in traffic.SPOOLED:
            assert push(sidecar, each, tokens) == [503, None]
        sidecar.kill()
    shutil.copyfile(f"{project.ledger}.spool", LATEST / "spool.sqlite3")


def pin_program(project, code):
    """What `receiver init` writes, and two programs from the docs."""
    shutil.rmtree(folder := LATEST / "program", ignore_errors=True)
    project.output("init", str(folder))
    shutil.copy(code / "docs/examples/ask.py", folder)
    page = (code / "docs/how-to/test-handlers.md").read_text()
    (folder / "tests.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    replayed = interface.replay_samples(shutil.copytree(folder, code / "program"), project.env)
    (LATEST / "replayed.json").write_text(json.dumps(replayed, indent=1) + "\n")


def save_sqlite(ledger):
    """Copy the ledger, with the folders taken out of its tracebacks."""
    with closing(sqlite3.connect(ledger, isolation_level=None)) as db:
        db.create_function("plain", 1, lambda text: re.sub(r'File "[^"]*/', 'File "', text))
        db.execute("UPDATE ledger_failures SET traceback = plain(traceback)")
        db.execute("VACUUM")
    shutil.copyfile(ledger, LATEST / "ledger.sqlite3")


def save_postgresql(project):
    """The released `receiver migrate` copies the rows, so both ledgers give the same answers."""
    programs = find_programs()
    with Cluster(programs) as cluster:
        url = cluster.create_database()
        project.json("migrate", "--to", url)
        command = [programs / "pg_dump", "--no-owner", "--no-privileges", url]
        dump = subprocess.run(command, capture_output=True, check=True).stdout
    # Older versions of psql do not know these two commands.
    dump = re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump)
    (LATEST / "ledger.postgresql.sql").write_bytes(dump)


if __name__ == "__main__":
    main()
