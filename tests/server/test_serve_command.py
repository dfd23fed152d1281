import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.cli.project import NOTE_ENDINGS, module
from tests.support import TOKEN, environment, eventually, status, unavailable


@pytest.mark.parametrize("token", [None, TOKEN, "env:OTHER"])
def test_the_banners_first_push_works_and_shows_no_token(forked, project, token):
    running = forked(module(NOTE_ENDINGS), env={"RECEIVER_TOKEN": token, "OTHER": TOKEN})
    banner = eventually(lambda: "push-config" in running.output and running.output)
    for part in (f"{running.url}/push", running.admin_url, "Handlers   ended"):
        assert part in banner
    assert running.json("push-config")["token"] not in banner

    command = banner.partition("Send a first push:")[2].partition("\n\n")[0]
    env = environment(running.env | {"no_proxy": "*"})
    done = subprocess.run(command, shell=True, cwd=project.folder, env=env, capture_output=True)
    if done.returncode == 127:
        unavailable("curl is not installed")
    assert json.loads(done.stdout)["result"] == "accepted"
    eventually(lambda: project.notes == ["t1"])
    assert running.stop(signal.SIGINT) == 0


def test_no_auth_lets_anyone_push_and_says_so(forked):
    running = forked(args=["--no-auth"])
    assert running.push(status(), token=None).status_code == 202
    eventually(lambda: "--no-auth" in running.output)


def test_a_port_in_use_gets_a_short_message(project):
    project.handlers()
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        done = project.run("serve", "--port", port, "--admin-port", 0, code=2)
    [line] = done.stderr.splitlines()
    assert str(port) in line


def test_push_config_gives_tokens_that_the_sidecar_accepts(forked, either):
    running = forked(ledger=either.env["RECEIVER_LEDGER"], env={"RECEIVER_TOKEN": None})
    standing = json.loads(running.cli("push-config").stdout)
    assert standing["url"] == f"{running.url}/push"
    assert running.push(status("a"), token=standing["token"]).status_code == 202

    token = running.json("push-config", "--one-task", "--ref", "order-7")["token"]
    assert running.push(status("b"), token=token).status_code == 202
    assert running.push(status("c"), token=token).status_code == 403
    assert either.json("show", "b")["ref"] == "order-7"
    assert "--one-task" in either.run("push-config", "--ref", "order-8", code=2).stderr


@pytest.mark.parametrize(
    "program", [[sys.executable, "-m", "receiver"], [Path(sys.executable).with_name("receiver")]]
)
def test_the_banners_push_config_command_works_as_printed(project, program):
    project.handlers()
    command = [*program, "serve", "--port", "0", "--admin-port", "0", "--ledger", "my ledger.db"]
    place = {"cwd": project.folder, "env": environment({"PATH": "/nowhere"}), "text": True}
    serving = project.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, **place))
    project.callback(serving.kill)
    url = serving.stdout.readline().split()[1]
    hint = next(line for line in serving.stdout if "push-config" in line)
    config = json.loads(subprocess.check_output(hint, shell=True, **place))
    assert config["url"] == url
    headers = {"Authorization": f"Bearer {config['token']}"}
    assert httpx.post(url, json=status(), headers=headers, trust_env=False).status_code == 202
