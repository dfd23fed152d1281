"""The Django project in docs/examples, under Django's test runner and with a real agent."""

import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import examples
from tests.results.example_agent import EXAMPLES, ExampleAgent
from tests.support import ROOT, environment, eventually

PROJECT = EXAMPLES / "django_claims"

# Beside the example's plain handlers, so that both kinds have used Django's connections.
ASYNC_HANDLER = """
from claims.models import Claim

@app.on_status("completed")
async def count():
    assert await Claim.objects.acount() == 1
"""
VISITOR = """
import io

from handlers import Claim, app
from django.db import transaction
from django.test import Client
from tests.support import eventually

client = Client(SERVER_NAME="localhost")

def upload():
    return client.post("/claims", {"receipt": io.BytesIO(b"1 kettle")}).url

with transaction.atomic():
    upload()
    transaction.set_rollback(True)
page = upload()
print(eventually(lambda: client.get(page).json()["question"]))
client.post(page, {"answer": "It leaks"})
task = app.sync.wait(Claim.objects.get().task_id, handled=True, timeout=60)
print(client.get(page).json()["cents"], task.data["reason"])
"""


@pytest.fixture
def python(tmp_path):
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)

    def run(*arguments, env):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment(env),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def variables(ledger):
    url = urlsplit(ledger)
    return {
        "PGHOST": url.hostname,
        "PGPORT": url.port,
        "PGUSER": url.username,
        "PGDATABASE": url.path[1:] if url.scheme else None,
    }


def test_its_own_tests_pass(python, ledger_url):
    report = python("-W", "error", "manage.py", "test", env=variables(ledger_url)).stderr
    assert "Ran 2 tests" in report


def test_a_claim_is_sent_answered_and_saved_unless_it_is_rolled_back(
    python, sidecar, postgres, postgres_url, tmp_path
):
    env = variables(postgres_url)
    with ExampleAgent(tmp_path) as agent:
        python("manage.py", "migrate", "--run-syncdb", env=env)
        running = sidecar(
            (PROJECT / "handlers.py").read_text() + ASYNC_HANDLER,
            toml=(PROJECT / "receiver.toml")
            .read_text()
            .replace("http://127.0.0.1:9999", agent.url),
            env=env,
        )
        lines = python("-c", VISITOR, env=env).stdout.splitlines()
        assert lines == ["What is the reason for the refund?", "4200 It leaks"]
        assert len(agent.started) == 1
    assert len(running.events("run.succeeded")) == 3
    left_open = "select query from pg_stat_activity where query like '%claims' || '_claim%'"
    eventually(lambda: not postgres.sql(postgres_url, left_open))


def test_the_how_to_quotes_the_project():
    code = "".join(path.read_text() for path in PROJECT.rglob("*.py"))
    quoted = examples(ROOT / "docs" / "how-to" / "django.md", "py")
    assert [block in code for block in quoted] == [True, True]
