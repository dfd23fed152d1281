"""The tutorial's files and commands, run in order, print what it shows."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx

from tests.docs.pages import examples
from tests.support import ROOT, Sidecar, environment, eventually, free_port

PAGE = ROOT / "docs" / "tutorial.md"


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False)


def test_the_tutorial(tmp_path):
    port = str(free_port())
    for text in (*examples(PAGE, "python"), *examples(PAGE, "toml")):
        name = text.partition("\n")[0].removeprefix("# ")
        (tmp_path / name).write_text(text.replace("9999", port))
    assert examples(PAGE, "sh")[1:] == ["python agent.py\n", "receiver serve\n"]

    with ExitStack() as stack:
        agent = stack.enter_context(subprocess.Popen([sys.executable, "agent.py"], cwd=tmp_path))
        stack.callback(agent.kill)
        sidecar = stack.enter_context(Sidecar(tmp_path, None))
        eventually(lambda: answers(f"http://127.0.0.1:{port}"), timeout=60)

        def run(command):
            command = re.sub("^receiver", f"{shlex.quote(sys.executable)} -m receiver", command)
            env = environment(sidecar.env)
            return subprocess.run(
                command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
            )

        def check(command, shown):
            if command.startswith("cat "):  # a person is slower than the handler
                eventually(lambda: run(command).stdout == shown)
            else:
                done = run(command)
                assert (done.returncode, done.stdout) == (0, shown), done.stderr

        steps = re.findall(r"^\$ (.*)\n([^$]*)", "".join(examples(PAGE, "console")), re.M)
        assert len(steps) == 11
        for command, shown in steps:
            if command == "rm broken":
                eventually(lambda: sidecar.events("run.failed"))
                assert "Needs attention" in answers(sidecar.admin_url).text
                assert "on fire" in answers(f"{sidecar.admin_url}/runs?state=failed").text
            check(command, shown)
