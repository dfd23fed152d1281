"""Looking at the ledger, mending it and keeping it."""

import json
import re
import sqlite3
import threading
from contextlib import closing

from tests.cli.project import NOTE_ENDINGS, module, totals
from tests.support import artifact, eventually, status

BROKEN = """
@app.on_status("completed", max_attempts=1)
async def refund(update):
    if not os.path.exists("mended"):
        raise RuntimeError(f"no bank for {update.task_id}")
    note(update.task_id)
"""


def test_status_counts_and_reports_handlers_that_no_longer_exist(either):
    either.handlers(BROKEN)
    either.replay(status("a", "working"), status("a"), status("b"), code=1)
    counted = either.json("status")
    assert (counted["tasks"], counted["updates"], counted["missing_handlers"]) == (2, 3, {})
    quiet = ["pending", "running", "succeeded", "retrying", "rejected", "held", "discarded"]
    assert counted["runs"] == dict.fromkeys(quiet, 0) | {"failed": 2}

    either.handlers("")
    assert either.json("status")["missing_handlers"] == {"refund": {"failed": 2}}
    assert "refund no longer exists, and has 2 unfinished runs" in either.run("status").stdout


def test_show_gives_the_task_and_its_timeline(either):
    either.handlers(BROKEN)
    working = status("a", "working", at=1, text="Half way")
    either.replay(working, working, artifact("a", "Result"), status("a"), code=1)
    text = either.run("show", "a").stdout
    for part in ("a: Result", "working: Half way (1 duplicate)", "no bank for a", "in refund"):
        assert part in text
    shown = either.json("show", "a")
    assert shown["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert [update["duplicates"] for update in shown["updates"]] == [1, 0, 0]
    assert "no task 'b'" in either.run("show", "b", code=1).stderr


def test_lists_are_filtered_limited_and_paged(either):
    either.handlers()
    either.replay(*(status(f"task-{n}") for n in range(600)), status("open", "working"))
    assert len({task["task_id"] for task in either.json("tasks")}) == 601
    assert len({run["id"] for run in either.json("runs", "--limit", 550)}) == 550
    assert [task["task_id"] for task in either.json("tasks", "--state", "working")] == ["open"]
    assert len(either.json("tasks", "task-59")) == 11
    assert "succeeded" in either.run("runs", "--task", "task-7", "--handler", "ended").stdout
    assert either.json("runs", "--run-state", "failed") == []
    table = either.run("tasks")
    assert len(table.stdout.splitlines()) == 51
    assert "more tasks" in table.stderr


def test_a_senders_text_stays_text(either):
    either.handlers(BROKEN)
    odd = "[red]é\x1b[2J\x9b\n\ud83d\0"
    name = either.payloads(artifact("t", odd), status("t", text=odd), status(odd))
    printed = [either.run("replay", name, code=1).stdout]
    printed += [either.run(*call).stdout for call in (["tasks"], ["runs"], ["show", "t"])]
    for text in printed:
        assert r"[red]é\x1b[2J\x9b\n\ud83d\x00" in text
        assert text.replace("\n", "").isprintable()
    assert either.json("tasks")[0]["task_id"] == odd
    assert r"\xe9" in either.run("tasks", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_refused_bodies_can_be_written_out_mended_and_replayed(forked, either):
    toml = "[sources.billing]\ntokens = ['b']"
    running = forked(module(NOTE_ENDINGS), toml=toml, ledger=either.env["RECEIVER_LEDGER"])
    misspelt = json.dumps(status("t")).replace("taskId", "tsakId").encode()
    config = running.json("push-config", "--source", "billing", "--one-task", "--ref", "order\\7")
    assert running.push(misspelt, source="billing", token=config["token"]).status_code == 400
    assert running.push(b'{"text": "\xff"}').status_code == 400
    assert re.search("billing .*taskId", either.run("refused").stdout)

    garbage, mendable = either.json("refused", "--out", "bodies")
    [path] = either.folder.glob(f"bodies/{mendable['number']}-*.json")
    path.write_text(path.read_text().replace("tsakId", "taskId"))
    assert "0 new files" in either.run("refused", "--out", "bodies").stderr
    assert garbage["source"] == "default"
    assert either.json("replay", "bodies", code=1) == totals(accepted=1, refused=1)
    shown = either.json("show", "t")
    assert (shown["source"], shown["ref"]) == ("billing", "order\\7")
    assert either.json("refused") == [garbage, mendable]


def test_refused_bodies_can_be_cleared(forked, either):
    running = forked(toml="[sources.billing]", ledger=either.env["RECEIVER_LEDGER"])
    for body in (b"a", b"b", b"c"):
        assert running.push(body).status_code == 400
    last, *_ = (row["number"] for row in either.json("refused", "--out", "bodies"))
    assert "--clear" in either.run("refused", last, code=2).stderr
    assert either.json("refused", "--clear", "--source", "billing")["cleared"] == 0
    assert either.json("refused", "--clear", last, 99, code=1) == {"cleared": 1, "missing": [99]}
    assert either.run("refused", "--clear").stdout == "2 refused bodies cleared.\n"

    running.push(b"d")
    assert "1 new file" in either.run("refused", "--out", "bodies").stderr


def test_a_running_sidecar_follows_retry_and_discard(forked, either):
    running = forked(module(BROKEN), ledger=either.env["RECEIVER_LEDGER"])
    for task_id in "abc":
        running.push(status(task_id))
    eventually(lambda: either.runs() == {"failed": 3})
    either.write("mended", "")

    assert either.json("discard", "--task", "c")["discarded"] == 1
    [run] = either.json("runs", "--task", "a")
    assert either.run("retry", run["id"]).stdout == "1 run retried.\n"
    eventually(lambda: either.notes == ["a"])
    assert either.json("retry", "--run-state", "failed", "--handler", "refund")["retried"] == 1
    eventually(lambda: either.runs() == {"succeeded": 2, "discarded": 1})

    assert "--force" in either.run("retry", run["id"], code=1).stdout
    either.run("retry", run["id"], "--force")
    eventually(lambda: either.notes == ["a", "b", "a"])


def test_mending_needs_a_selection_that_exists(project):
    project.handlers()
    project.replay(status())
    assert "--run-state" in project.run("discard", code=2).stderr
    assert "run id" in project.run("retry", "nonsense", code=2).stderr
    assert "no run 9.9.ended" in project.run("retry", "9.9.ended", code=1).stderr


def test_a_filter_that_nothing_knows_is_named(either):
    either.handlers(BROKEN)
    either.write("receiver.toml", "[sources.old]")
    either.replay(status("a"), args=["--source", "old"], code=1)
    either.handlers()
    either.write("receiver.toml", "")
    assert "no handler 'refnud'" in either.run("retry", "--handler", "refnud", code=2).stderr
    assert "no task 'b'" in either.run("discard", "--task", "b", code=1).stderr
    assert "in old" in either.run("retry", "--task", "a", "--source", "default", code=1).stderr
    for call in (["discard", "--task", "a"], ["runs"], ["export"]):
        assert "no source 'odl'" in either.run(*call, "--source", "odl", code=2).stderr
    assert either.json("retry", "--handler", "ended")["retried"] == 0
    assert either.json("discard", "--handler", "refund", "--source", "old")["discarded"] == 1


def test_backfill_takes_a_source_and_seconds(project):
    project.handlers("")
    project.write("receiver.toml", "[sources.billing]")
    project.replay(status("a"), {"source": "billing", "body": status("b")})
    project.handlers()
    assert "--since" in project.run("backfill", "ended", "--since", 1777885200, code=2).stderr
    assert project.json("backfill", "ended", "--since", 3600, "--source", "billing")["runs"] == 1
    project.run("replay", "/dev/null")
    assert project.notes == ["b"]


def test_backfill_gives_a_new_handler_the_old_updates_once(either):
    either.handlers("")
    either.replay(status("a", "working"), status("a"), status("b"))
    either.handlers()
    assert either.json("backfill", "ended", "--since", "2999-01-01T00:00Z")["runs"] == 0
    assert either.json("backfill", "ended", "--since", "1h")["runs"] == 2
    assert either.json("backfill", "ended")["runs"] == 0
    either.run("replay", "-")
    assert sorted(either.notes) == ["a", "b"]
    assert "the handlers are ended" in either.run("backfill", "endde", code=2).stderr
    assert "--since" in either.run("backfill", "ended", "--since", "01/02/2026", code=2).stderr


def test_a_pruned_task_still_recognises_its_duplicates(either):
    either.handlers()
    either.replay(artifact(text="secret"), status())
    assert either.json("prune") == {"payloads": 0, "tasks": 0}
    assert either.json("prune", env={"RECEIVER_KEEP_PAYLOADS": "0s"})["payloads"] == 1
    shown = either.run("show", "t1").stdout
    assert "Pruned" in shown
    assert "secret" not in shown
    assert either.replay(artifact(text="secret"), status()) == totals(duplicates=2)
    assert either.replay(status(state="working")) == totals(accepted=1)
    assert either.json("show", "t1")["pruned"]


def test_a_backup_taken_under_load_opens_whole(forked, project):
    running = forked(module(NOTE_ENDINGS))
    answered, stop = [], threading.Event()

    def push():
        while not stop.is_set():
            answered.append(running.push(status(f"t{len(answered)}")).status_code)

    load = threading.Thread(target=push)
    load.start()
    try:
        before = eventually(lambda: len(answered) > 100 and len(answered))
        project.run("backup", "copy.db")
    finally:
        stop.set()
        load.join()
    assert set(answered) == {202}
    with closing(sqlite3.connect(project.folder / "copy.db")) as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    tasks = project.json("status", "--ledger", "copy.db")["tasks"]
    assert before <= tasks == len(project.json("runs", "--ledger", "copy.db"))


def test_a_backup_overwrites_nothing(project):
    project.handlers()
    project.replay(status())
    project.write("precious", "text")
    assert "precious" in project.run("backup", "precious", code=2).stderr
    assert (project.folder / "precious").read_text() == "text"


def test_a_backup_of_postgresql_points_to_pg_dump(project, postgres_url):
    project.env["RECEIVER_LEDGER"] = postgres_url
    project.handlers()
    project.replay(status())
    assert "pg_dump" in project.run("backup", "copy.db", code=2).stderr


def test_a_command_stalled_on_a_full_pipe_lets_the_wal_be_reset(project):
    project.handlers()
    project.replay(*(artifact("big", f"{n} " * 200, append=n > 0) for n in range(1500)))
    project.replay(*(status(f"t{n}") for n in range(1500)))
    calls = (["export"], ["tasks", "--json"], ["runs", "--json"], ["show", "big", "--json"])
    stalled = [project.start(*call) for call in calls]
    for process in stalled:
        assert process.stdout.read(1)
    project.replay(*(status(f"later{n}") for n in range(500)))

    # A checkpoint can empty the WAL only while nobody holds a read open.
    with closing(sqlite3.connect(project.folder / "receiver.db", timeout=20)) as ledger:
        assert ledger.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
    assert [process.poll() for process in stalled] == [None] * len(calls)
    for process in stalled:
        process.stdout.read()
        assert process.wait(60) == 0


def test_migrate_keeps_duplicates_runs_and_the_generated_token(project, postgres_url):
    project.handlers(BROKEN)
    project.replay(status(), code=1)
    token = json.loads(project.run("push-config").stdout)["token"]
    assert "Copied to postgresql://" in project.run("migrate", "--to", postgres_url).stdout

    project.env["RECEIVER_LEDGER"] = postgres_url
    assert project.runs() == {"failed": 1}
    project.write("mended", "")
    assert project.replay(status()) == totals(duplicates=1)
    assert project.notes == ["t1"]
    assert json.loads(project.run("push-config").stdout)["token"] == token
    assert next(project.folder.glob("receiver-*.token")).stat().st_mode & 0o777 == 0o600
    assert "SQLite" in project.run("migrate", "--to", postgres_url, code=2).stderr


def test_mending_acts_on_no_more_and_no_less_than_was_named(project):
    project.handlers(BROKEN)
    project.write("receiver.toml", "[sources.billing]")
    project.replay(status("a"), {"source": "billing", "body": status("a")}, code=1)
    for call in (
        "retry --run-state held --run-state failed",
        "discard --task b --task a",
        "runs --handler other --handler refund",
        "export --source billing --source default",
        "tasks --state failed --state completed",
    ):
        assert "give it once" in project.run(*call.split(), code=2).stderr
    assert "Choose with --source" in project.run("discard", "--task", "a", code=2).stderr
    refused = project.run("discard", "1.1.refund", "--run-state", "held", code=1)
    assert "no run 1.1.refund that fits the filters" in refused.stderr
    assert project.runs() == {"failed": 2}
