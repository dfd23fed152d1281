"""The code of the how-to pages about results, as it stands on those pages."""

import asyncio
import shutil
import subprocess
import sys
from types import ModuleType

import pytest

from receiver.testing import Harness, status_update
from tests.docs.pages import examples
from tests.support import ROOT, environment, unavailable

HOW_TO = ROOT / "docs" / "how-to"


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Imports a page's Python example, in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def load(name):
        [code] = examples(HOW_TO / name, "python")
        module = ModuleType("example")
        monkeypatch.setitem(sys.modules, "example", module)
        exec(code, vars(module))
        return module

    return load


def shell(name, old, new, folder):
    [script] = examples(HOW_TO / name, "sh")
    receiver = f'receiver() {{ "{sys.executable}" -m receiver "$@"; }}\n'
    command = ["sh", "-ec", receiver + script.replace(old, new)]
    env = environment({"no_proxy": "127.0.0.1"})
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_wait_for_a_result(page, agent, capsys):
    example = page("wait-for-a-result.md")
    scores = await asyncio.gather(*(example.score(example.Order(id)) for id in (7, 8, 7)))
    assert [score.points for score in scores] == [70, 80, 70]
    assert len(agent.started) == 2
    await example.show_progress(agent.started[0])
    assert "\nartifact" in capsys.readouterr().out


def test_wait_for_a_result_in_a_shell(running_agent, tmp_path):
    answer = shell("wait-for-a-result.md", "http://127.0.0.1:9999", running_agent.url, tmp_path)
    assert answer == "You said: Hello\n"


async def test_let_a_person_answer(page):
    example = page("let-a-person-answer.md")
    async with Harness(example.app) as harness:
        for text in ("Spend $5?", "Spend $5000?"):
            await harness.push(status_update("input-required", text))
        small, large = example.inbox
        assert not await example.answer(small, "Yes")
        assert [await example.answer(large, "No") for _ in range(2)] == [True, True]
    assert [call.text for call in harness.sent] == ["No"]


async def test_join_several_tasks(page):
    example = page("join-several-tasks.md")
    async with Harness(example.app) as harness:
        await example.start("paper")
        await harness.drain()
        await harness.push(status_update("completed", "Good", task_id="sent-1"))
        await harness.push(status_update("completed", "Fine", task_id="sent-3"))
        await harness.advance(599)
        assert harness.query("SELECT * FROM reports") == []
        await harness.advance(1)
        await harness.push(status_update("completed", "Too late", task_id="sent-2"))
        assert harness.query("SELECT * FROM reports") == [("paper", "Good\nFine")]


def test_use_another_language(forked, agent, tmp_path):
    if not (shutil.which("curl") and shutil.which("jq")):
        unavailable("curl and jq are not installed")
    answer = shell("use-another-language.md", ":8081", f":{forked().admin_port}", tmp_path)
    assert answer == "You said: Hello\n"
