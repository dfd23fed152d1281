"""Credentials that a command prints, for each account."""

import asyncio
import sys

import httpx
import psutil
import pytest
import uvloop

from receiver import AgentError, SetupError
from receiver.client.errors import is_temporary
from receiver.settings import load_settings
from receiver.settings.model import Command
from tests.client.support import HOST, URL, WELL_KNOWN, card, error, send, working
from tests.support import until

PRINT_KEY = """
echo "$RECEIVER_SOURCE $RECEIVER_ACCOUNT" >> runs
printf '{"headers": {"X-Customer": "%s-%s"}, "expires_in": 600}' "$RECEIVER_ACCOUNT" $(wc -l < runs)
"""


@pytest.fixture
def with_script(server, tmp_path):
    def client(script, **settings):
        command = Command(("sh", "-c", script), str(tmp_path))
        return server.client(source={"agent_credentials": command}, **settings)

    return client


async def test_each_account_has_its_own_headers_until_they_expire(server, with_script, tmp_path):
    async with with_script(PRINT_KEY) as client:
        for account, later, key in [
            ("a", 0, "a-1"),
            (None, 0, "-2"),
            ("a", 9, "a-1"),
            ("a", 550, "a-3"),
        ]:
            server.clock.advance(later)
            await asyncio.gather(*(send(client, account=account) for _ in range(3)))
            assert server.last.headers["X-Customer"] == key

    assert server.requests[0].headers["X-Customer"] == "a-1"  # the card's
    assert (tmp_path / "runs").read_text() == "default a\ndefault \ndefault a\n"


@pytest.mark.parametrize("status", [401, 403])
async def test_refused_headers_are_renewed_and_never_quoted(server, with_script, status):
    async with with_script(PRINT_KEY) as client:
        await send(client, account="other")
        server.answer = lambda call: error(1, f"{call.headers['X-Customer']} is revoked", status)
        with pytest.raises(AgentError, match=r"'\*\*\* is revoked'.*agent_credentials"):
            await send(client, account="a")
        server.answer = working
        for account in ("a", "other"):
            await send(client, account=account)

    renewed = ["a-3", "a-4"] if status == 401 else ["a-3"]
    keys = [each.headers["X-Customer"] for each in server.posts]
    assert keys == ["other-1", "a-2", *renewed, "other-1"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo s3cret; echo s3cret >&2; exit 3", "ended with status 3"),
        ("echo s3cret", "did not print"),
        ("""echo '{"s3cret": 1}'""", "did not print"),
        ("""echo '{"headers": {"s3cret": 1}}'""", "did not print"),
        ("""echo '{"headers": {"X s3cret": "a"}}'""", "did not print"),
        (r"""printf %s '{"headers": {"X": "s3cret\nY: 1"}}'""", "did not print"),
        ("""echo '{"headers": {"Content-Length": "1"}}'""", "did not print"),
        ("yes s3cret", "printed more than"),
    ],
)
async def test_a_command_that_fails_is_named_without_its_output(
    server, with_script, capfd, script, words
):
    async with with_script(script) as client:
        with pytest.raises(AgentError, match=f"agent_credentials.*'a', {words}") as failure:
            await send(client, account="a")

    assert is_temporary(failure.value)
    assert not server.requests
    assert "s3cret" not in f"{failure.value} {capfd.readouterr()}"


async def test_a_command_that_hangs_is_ended(with_script):
    async with with_script("sleep 60", agent_timeout=0.1, send_timeout=0.05) as client:
        with pytest.raises(AgentError, match=r"within 0.1 s \(agent_timeout\)") as failure:
            await send(client)
    assert is_temporary(failure.value)


async def test_a_hanging_command_holds_back_no_other_account(with_script, tmp_path):
    script = (
        f'[ "$RECEIVER_ACCOUNT" = slow ] && {{ sleep 60 & echo $! > child; wait; }}\n{PRINT_KEY}'
    )
    child = tmp_path / "child"
    async with with_script(script) as client:
        slow = asyncio.create_task(send(client, account="slow"))
        await until(lambda: child.exists() and child.read_text())
        process = psutil.Process(int(child.read_text()))
        await send(client, account="quick")
        assert slow.cancel()

    await until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


async def test_a_card_that_one_account_may_not_see_is_read_by_the_next(server, with_script):
    def serve(request):
        is_known = request.headers["X-Customer"].startswith("good")
        return httpx.Response(200 if is_known else 403, json=card(f"{HOST}/rpc"))

    server.pages[URL + WELL_KNOWN] = serve
    async with with_script(PRINT_KEY) as client:
        urls = [(await client.profile(each)).route.url for each in ("bad", "bad", "good", "bad")]
    assert urls == [URL, URL, f"{HOST}/rpc", f"{HOST}/rpc"]
    assert sum(each.url == URL + WELL_KNOWN for each in server.requests) == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_an_accounts_name_stays_text(with_script, tmp_path, run):
    name = "é'; $(touch made) `touch made`\n"
    script = """printf %s "$RECEIVER_ACCOUNT" > seen; echo '{"headers": {}}'"""

    async def main():
        async with with_script(script) as client:
            await send(client, account=name)
            for impossible in ("a\0b", "\ud83d", "a" * 2**21):
                with pytest.raises(AgentError, match="cannot be started"):
                    await send(client, account=impossible)

    run(main())
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("seen", name)]


async def test_a_command_runs_beside_its_settings_file(server, tmp_path):
    (tmp_path / "keys.py").write_text("""print('{"headers": {"X-Key": "abc"}}')""")
    file = tmp_path / "receiver.toml"

    async def headers(written):
        file.write_text(f"sources.default.agent_credentials = {written}")
        command = load_settings(config=file).source("default").agent_credentials
        async with server.client(source={"agent_credentials": command}) as client:
            return await client.headers(None)

    assert await headers([sys.executable, "-S", "keys.py"]) == {"x-key": "abc"}
    with pytest.raises(AgentError, match=r"cannot be started: '\./missing': No such file"):
        await headers(["./missing"])
    for wrong in ('"python keys.py"', [], ["python", 3]):
        with pytest.raises(SetupError, match="must be a list of a program and its arguments"):
            await headers(wrong)
