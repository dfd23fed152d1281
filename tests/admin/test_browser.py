"""An operator's job, in a real browser against the real sidecar."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import artifact, eventually, status, unavailable

HANDLERS = """
from pathlib import Path
from receiver import Receiver

app = Receiver()

@app.on_status("completed", max_attempts=1)
def refund(task):
    if not Path("bank-is-up").exists():
        raise ConnectionError("the bank hung up")
    with open("refunds", "a") as refunds:
        print(task.id, file=refunds)
"""
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        unavailable("there is no chromium on PATH")
    with sync_playwright() as driver:
        expect.set_options(timeout=30_000)
        launched = driver.chromium.launch(executable_path=program, args=QUIET)
        yield launched
        launched.close()


def test_an_operator_finds_a_failure_reads_it_and_mends_it(sidecar, browser):
    served = sidecar(HANDLERS, env={"RECEIVER_ADMIN_TOKEN": "night-shift"})
    page = browser.new_page(http_credentials={"username": "me", "password": "night-shift"})
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda line: complaints.append(line.text))

    page.goto(served.admin_url)
    expect(page.get_by_text("Nothing needs attention")).to_be_visible()
    token = served.json("push-config", "--one-task", "--ref", "order-17")["token"]
    markup = "<img src=x onerror=alert(1)>"
    assert served.push(artifact("task-a", markup), token=token).is_success
    assert served.push(status("task-a"), token=token).is_success
    assert served.push(status("task-b")).is_success
    expect(page.get_by_role("link", name="2 runs of refund")).to_be_visible()  # without a reload

    page.get_by_label("Find a task by id or ref").fill("order-17")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name="task-a").click()
    expect(page.locator("aside")).to_contain_text(markup)
    expect(page.locator(".failure pre")).to_contain_text(
        'raise ConnectionError("the bank hung up")'
    )

    page.locator("#payload-1 summary").click()
    assert served.push(artifact("task-a", markup), token=token).is_success
    expect(page.get_by_text("1 duplicate")).to_be_visible()
    expect(page.locator("#payload-1 pre")).to_be_visible()  # the refresh left it open

    (served.folder / "bank-is-up").touch()
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_have_text("1 run will be tried again.")
    page.mouse.move(0, 0)
    expect(page.locator(".run .badge")).to_have_text("succeeded")

    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="failed 1").click()
    discard = page.get_by_role("button", name="Discard all failed")
    expect(discard).to_be_visible()
    page.wait_for_load_state()  # the button is there before the script that asks
    page.once("dialog", lambda dialog: dialog.dismiss())
    discard.click()
    assert served.json("status")["runs"]["failed"] == 1
    page.once("dialog", lambda dialog: dialog.accept())
    discard.click()
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.wait_for_load_state()  # its styles and its script are needed below
    assert eventually(lambda: served.lines("refunds")) == ["task-a"]

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert complaints == []
    assert all(url.startswith(served.admin_url) for url in requested)

    served.stop()
    expect(page.get_by_role("button", name="Stale")).to_be_visible()
