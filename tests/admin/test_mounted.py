"""`app.dashboard` inside another app, following docs/how-to/embed.md."""

import re

import httpx
import pytest
from fastapi import FastAPI

from receiver import Receiver
from receiver.settings import Settings
from tests.admin.client import Page, open_admin, samples
from tests.docs.pages import examples
from tests.support import ROOT, TOKEN, status

FASTAPI, LITESTAR = examples(ROOT / "docs" / "how-to" / "embed.md", "python")
SITE = "https://shop.example.com"


def client_of(asgi, **options):
    transport = httpx.ASGITransport(asgi, **options)
    return httpx.AsyncClient(transport=transport, base_url=SITE, follow_redirects=True)


def with_sessions(host):
    """Stands in for the host's session middleware."""

    async def app(scope, receive, send):
        signed_in = (b"cookie", b"user=ada") in scope["headers"]
        await host(scope | {"session": {"operator": signed_in}}, receive, send)

    return app


async def crawl(client, start, prefix):
    """Follow every link from `start`, and return the paths found below `prefix`."""
    found, waiting = set(), [httpx.URL(SITE + start)]
    while waiting:
        answer = await client.get(waiting.pop(), headers={"Accept": "text/html"})
        assert answer.status_code == 200, answer.url
        for address in re.findall(r'(?:href|src|action)="([^"#?]+)', answer.text):
            url = answer.url.join(address)
            assert url.path.startswith(f"{prefix}/"), (answer.url, address)
            is_change = url.path.endswith(("pause", "resume", "retry", "discard", "confirm"))
            if url.path not in found and not is_change:
                waiting.append(url)
            found.add(url.path)
    return {path.removeprefix(prefix) for path in found}


@pytest.mark.parametrize("code", [FASTAPI, LITESTAR], ids=["fastapi", "litestar"])
async def test_the_documented_hosts_serve_it_behind_their_sign_in(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECEIVER_TOKEN", TOKEN)
    main = {}
    # Litestar's default logging would replace that of the test run, and leave a thread.
    exec(code.replace("dashboard], ", "dashboard], logging_config=None, "), main)
    async with client_of(with_sessions(main["host"])) as client, main["app"].running():
        token = {"X-A2A-Notification-Token": TOKEN}
        assert (await client.post("/a2a/push", json=status(), headers=token)).status_code == 202
        for path in ("/ops/", "/ops/tasks/1", "/ops/metrics"):
            assert (await client.get(path, follow_redirects=False)).status_code in (303, 401)

        client.cookies["user"] = "ada"
        for start in ("/ops", "/ops/tasks/1/"):
            assert {"/tasks/1/json", "/static/live.js"} <= await crawl(client, start, "/ops")
        assert samples(await client.get("/ops/metrics"))["receiver_answers_total", "202"] == 1

        form = {"handler": "announce"}
        for headers in ({}, {"Origin": "https://example.com"}, {"Sec-Fetch-Site": "same-site"}):
            answer = await client.post("/ops/handlers/pause", data=form, headers=headers)
            assert answer.status_code == 403
        assert "announce active" in Page(await client.get("/ops/handlers")).words
        answer = await client.post("/ops/handlers/pause", data=form, headers={"Origin": SITE})
        assert (answer.url.path, "announce paused" in Page(answer).words) == ("/ops/handlers", True)

        for path in ("/ops/push-configs", "/ops/api/send"):
            assert (await client.post(path, headers={"Origin": SITE})).status_code == 404


@pytest.mark.parametrize("mount", ["", "/tasks"])
async def test_it_works_behind_a_proxy_that_takes_a_prefix_off(tmp_path, mount):
    async with open_admin(tmp_path / "receiver.db") as admin:
        await admin.push(status("bad"), b"{")
        host = FastAPI()
        host.mount(mount, admin.app.unguarded_dashboard)

        async def proxy(scope, receive, send):
            path = scope["path"].removeprefix("/internal")
            await host(scope | {"path": path, "raw_path": path.encode()}, receive, send)

        async with client_of(proxy) as client:
            found = await crawl(client, f"/internal{mount}/", f"/internal{mount}")
        assert {"/tasks/1/json", "/refused/1", "/runs/retry"} <= found


async def test_it_answers_only_while_running_and_honours_admin_token(tmp_path):
    app = Receiver()
    async with client_of(app.dashboard) as client:
        for _ in range(2):
            answer = await client.get("/", headers={"Accept": "text/html"})
            assert (answer.status_code, "app.running()" in answer.text) == (503, True)
            assert (await client.get("/static/style.css")).status_code == 200
            async with app._open(Settings(ledger=str(tmp_path / "ledger.db"), admin_token="key")):
                assert (await client.get("/")).status_code == 401
                assert (await client.get("/", auth=("", "key"))).status_code == 200


async def test_without_admin_token_it_only_says_how_to_set_one(tmp_path):
    async with open_admin(tmp_path / "receiver.db") as admin:
        await admin.push(status("t1", text="a private answer"))
        async with client_of(admin.app.dashboard) as client:
            client.headers.update({"Host": "localhost", "Sec-Fetch-Site": "same-origin"})
            paths = ("/", "/tasks", "/tasks/1", "/tasks/1/answer", "/metrics")
            answers = [await client.get(path, headers={"Accept": "text/html"}) for path in paths]
            answers.append(await client.post("/handlers/pause", data={"handler": "refund"}))
        for answer in answers:
            assert (answer.status_code, "RECEIVER_ADMIN_TOKEN" in answer.text) == (403, True)
            assert "private" not in answer.text
        assert "refund active" in (await admin.page("/handlers")).words
