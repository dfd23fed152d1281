"""Every Python example of the manual runs as it stands, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from receiver.settings import load_settings
from tests.docs.pages import examples
from tests.support import ROOT, environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTEST = "-m pytest -q -o asyncio_default_fixture_loop_scope=function"


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(examples(page, language), 1)
        if page.name != "tutorial.md"  # whose agent runs for ever, and which has a test of its own
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    has_tests = re.search(r"^(async )?def test_", code, re.MULTILINE)
    runner = PYTEST if has_tests else ""
    done = subprocess.run(
        [sys.executable, *runner.split(), "-W", "error", "example.py"],
        cwd=tmp_path,
        env=environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_settings_example_loads(text, tmp_path):
    (tmp_path / "receiver.toml").write_text(text, encoding="utf-8")
    environ = dict.fromkeys(re.findall(r'ledger = "env:(\w+)"', text), "postgresql://db/app")
    assert "default" in load_settings(config=tmp_path / "receiver.toml", environ=environ).sources


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_heading(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
