import json
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.cli.project import NOTE_ENDINGS, module, totals
from tests.support import artifact, eventually, free_port, status

BILLING = "[sources.billing]\ntokens = ['billing-token']\n"


def test_it_tells_each_fate_and_outcome_and_then_a_summary(project):
    project.handlers()
    name = project.payloads(status("t"), status("t"), status("t", "working", at=1))
    done = project.run("replay", name)
    *lines, deliveries, attempts = done.stdout.splitlines()
    assert sorted(lines) == [
        "accepted   in.jsonl:1  t: completed",
        "accepted   in.jsonl:3  t: working (stale)",
        "duplicate  in.jsonl:2  t: nothing new",
        "succeeded    ended on t",
    ]
    assert deliveries == "3 deliveries: 2 accepted, 1 duplicate, 0 refused."
    assert attempts == "1 handler attempt: 1 succeeded."
    assert done.stderr == ""


def test_bad_entries_are_located_and_the_rest_is_processed(either):
    either.handlers()
    no_id = {"statusUpdate": {"status": {"state": "TASK_STATE_WORKING"}}}
    stranger = {"body": status("c"), "source": "stranger"}
    lines = [json.dumps(status("a")), "{oops", *map(json.dumps, [no_id, stranger, status("b")])]
    either.write("in.jsonl", "\n".join(lines))
    done = either.run("replay", "in.jsonl", "--json", code=1)
    assert json.loads(done.stdout) == totals(accepted=2, refused=3)
    assert re.search(r"in.jsonl:2 .*not valid JSON", done.stderr)
    assert re.search(r"in.jsonl:3 .*taskId", done.stderr)
    assert re.search(r"in.jsonl:4 .*no source 'stranger'", done.stderr)
    assert sorted(either.notes) == ["a", "b"]


def test_a_folder_of_files_as_windows_saves_them(project):
    project.handlers("")
    (project.folder / "saved").mkdir()
    for number, encoding in ((1, "utf-16"), (2, "utf-8-sig"), (10, "utf-8")):
        chunk = artifact("t", f"é{number} ", append=number > 1)
        text = json.dumps(chunk, indent=2, ensure_ascii=False)
        (project.folder / f"saved/{number}.JSON").write_text(text, encoding, newline="\r\n")
    project.payloads(status("other"), name="saved/11.bak")
    done = project.run("replay", "saved", "--json")
    assert json.loads(done.stdout) == totals(accepted=3)
    assert "Skipped saved/11.bak" in done.stderr
    [joined] = project.json("show", "t")["task"]["artifacts"]
    assert "".join(part["text"] for part in joined["parts"]) == "é1 é2 é10 "


def test_order_holds_over_many_batches(either):
    either.handlers("")
    chunks = [artifact("t", f"{n % 3}", append=n > 0) for n in range(1500)]
    assert either.replay(*chunks) == totals(accepted=1500)
    assert either.replay(*chunks) == totals(duplicates=1500)
    shown = either.json("show", "t")
    assert "".join(p["text"] for p in shown["task"]["artifacts"][0]["parts"]) == "012" * 500
    assert [update["seq"] for update in shown["updates"]] == list(range(1, 1501))


def test_standard_input_is_handled_as_it_arrives(project):
    project.handlers()
    process = project.start("replay", "-", "--json")
    process.stdin.write(f"data: {json.dumps(status('a'))}\n\n".encode())
    process.stdin.flush()
    eventually(lambda: project.notes == ["a"])
    printed, _ = process.communicate(json.dumps(status("b")).encode(), timeout=60)
    assert json.loads(printed) == totals(accepted=2)


def test_a_second_replay_runs_the_failed_handler_again_and_not_the_other(either):
    either.handlers("""
        @app.on_status("completed")
        async def steady():
            note("steady")

        @app.on_status("completed", backoff=3600)
        async def flaky(run):
            note("flaky")
            if run.attempt == 1:
                raise RuntimeError("not yet")
    """)
    name = either.payloads(status())
    assert "flaky on t1: RuntimeError: not yet" in either.run("replay", name).stdout
    assert either.runs() == {"succeeded": 1, "retrying": 1}
    assert "flaky on t1, attempt 2" in either.run("replay", name).stdout
    assert "No handler ran." in either.run("replay", name).stdout
    assert either.notes == ["steady", "flaky", "flaky"]


def test_what_handlers_print_stays_out_of_the_json(project):
    project.handlers("""
        print("importing")

        @app.on_update()
        def chatty():
            print("running")
    """)
    done = project.run("replay", project.payloads(status()), "--json")
    assert json.loads(done.stdout) == totals(accepted=1)
    assert done.stderr.split() == ["importing", "running"]


def test_an_entry_keeps_its_source_and_ref_unless_a_source_is_given(either):
    either.handlers()
    either.write("receiver.toml", BILLING)
    entry = {"headers": {}, "body": status(), "source": "billing", "ref": "order-7"}
    either.replay(entry)
    exported = either.run("export", "--source", "billing").stdout
    either.run("replay", "-", "--source", "default", input=exported)
    listed = [(task["source"], task["ref"]) for task in either.json("tasks")]
    assert listed == [("default", "order-7"), ("billing", "order-7")]
    assert "--source" in either.run("show", "t1", code=2).stderr
    assert either.json("show", "t1", "--source", "billing")["ref"] == "order-7"


def test_beside_a_sidecar_each_handler_still_runs_once(forked, either):
    running = forked(module(NOTE_ENDINGS), ledger=either.env["RECEIVER_LEDGER"])
    running.push(status("pushed"))
    eventually(lambda: either.notes)
    assert either.replay(status("pushed"), status("new")) == totals(accepted=1, duplicates=1)
    eventually(lambda: either.runs() == {"succeeded": 2})
    assert either.notes == ["pushed", "new"]


def test_to_pushes_with_the_configured_tokens_and_the_sender_keys(forked, project):
    running = forked(module(NOTE_ENDINGS), toml=BILLING, env={"RECEIVER_TOKEN": None})
    keyed = {"Idempotency-Key": "k", "Authorization": "Bearer for-another-address"}
    entries = [
        status("a"),
        status("a"),
        {"headers": keyed, "body": status("b"), "source": "billing"},
        {"headers": keyed, "body": status("c"), "source": "billing"},
    ]
    assert project.replay(*entries, args=["--to", running.url], code=1) == totals(2, 1, 1)
    assert project.replay(status("b"), args=["--to", f"{running.url}/push/billing"]) == totals(0, 1)
    eventually(lambda: sorted(project.notes) == ["a", "b"])

    wrong = {"RECEIVER_TOKEN": "wrong"}
    done = project.run("replay", "in.jsonl", "--to", f"{running.url}/push", env=wrong, code=1)
    assert "in.jsonl:1  401" in done.stderr
    done = project.run("replay", "in.jsonl", "--to", running.url, "--ledger", "other.db", code=1)
    assert "401 Send a token" in done.stderr
    assert not list(project.folder.glob("other.db*"))


def test_to_stops_where_nobody_listens(project):
    name = project.payloads(status())
    done = project.run("replay", name, "--to", f"http://127.0.0.1:{free_port()}", code=1)
    assert "stopped at in.jsonl:1" in done.stderr
    assert "must be a URL" in project.run("replay", name, "--to", "localhost:1", code=2).stderr


def test_long_input_shows_a_progress_bar_on_a_terminal(project):
    project.handlers("")
    project.env["TERM"] = "xterm"
    name = project.payloads(*(artifact(f"t{n}", "x" * 1000) for n in range(300)))
    screen, terminal = pty.openpty()
    process = project.start("replay", name, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux ends it with EIO
        while more := file.read(65536):
            shown += more
    assert process.wait(60) == 0
    assert b"Replaying" in shown
    assert shown.count(b"in.jsonl:") == 300


def test_quiet_drops_info_logs_and_our_errors_go_by_their_bare_names(project):
    project.handlers("""
        import logging, structlog

        @app.on_update()
        async def picky():
            structlog.get_logger().info("chatter")
            logging.getLogger("mine").info("chatter")
            structlog.get_logger().warning("trouble")
            raise Reject("no")
    """)
    assert project.run("replay", project.payloads(status("a")), code=1).stderr.count("chatter") == 2
    done = project.run("replay", project.payloads(status("b")), "--quiet", code=1)
    assert "chatter" not in done.stderr
    assert "trouble" in done.stderr
    assert "picky on b: Reject: no" in done.stdout


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/a2a", "/a2a/push"),
        ("/a2a/push/", "/a2a/push"),
        ("/a2a/push/billing", "/a2a/push/billing"),
    ],
)
def test_to_finds_the_route_below_a_prefix(project, given, path):
    asked = []

    class Host(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            asked.append(self.path)
            self.send_error(404)

    project.write("receiver.toml", "[sources.billing]")
    with HTTPServer(("127.0.0.1", 0), Host) as host, ThreadPoolExecutor() as pool:
        host.timeout = 60
        pool.submit(host.handle_request)
        url = f"http://127.0.0.1:{host.server_port}{given}"
        done = project.run("replay", project.payloads(status()), "--to", url, code=1)
    assert asked == [path]
    assert "404 and not in a sidecar's words" in done.stderr
