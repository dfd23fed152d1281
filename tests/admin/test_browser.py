"""An operator's jobs, in a real browser."""

import csv
import itertools
import re
from contextlib import ExitStack
from functools import partial

import pytest
from playwright.sync_api import expect

from receiver import Receiver
from receiver.ledger.runs.manual import Selection
from receiver.ledger.sends.model import send_key
from tests.admin.agent import MARKUP
from tests.admin.browser import chromium, open_site
from tests.admin.client import with_agent
from tests.support import artifact, eventually, status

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
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
DEVICES = {"mouse": {}, "phone": PHONE, "no script": {"java_script_enabled": False}}
# Shortens the pause between refreshes, so that the tests need not wait for it.
HURRY = """
const later = window.setTimeout;
window.setTimeout = (call, delay) => later(call, delay === 3000 ? 150 : delay);
"""
WIDTH_AND_EDGES = """[
  document.documentElement.scrollWidth,
  ...[...document.querySelectorAll("main :is(button:enabled, .error:not(:empty))")]
    .map(each => each.getBoundingClientRect().right),
]"""


@pytest.fixture(scope="module")
def tabs():
    """Gives the one tab with these options. Opening a tab takes longer than most tests do."""
    opened = {}
    with chromium() as browser:

        def tab(**options):
            if (name := repr(options)) not in opened:
                opened[name] = browser.new_page(**options)
                opened[name].add_init_script(HURRY)
            return opened[name]

        yield tab


@pytest.fixture
def new_page(tabs):
    errors = []

    def note(error):
        errors.append(error)

    with ExitStack() as stack:

        def open_page(**options):
            page = tabs(**options)
            page.on("pageerror", note)
            stack.callback(page.remove_listener, "pageerror", note)
            stack.callback(page.mouse.move, 0, 0)
            stack.callback(page.goto, "about:blank")
            return page

        yield open_page
    assert errors == []


@pytest.fixture
def site(ledger_url, agent):
    """The admin listener on SQLite, and a mounted dashboard on PostgreSQL."""
    prefix = "/shop/ops" if "://" in ledger_url else ""
    with open_site(ledger_url, prefix, **with_agent(agent)) as opened:
        yield opened


@pytest.fixture
def mounted(tmp_path):
    with open_site(tmp_path / "receiver.db", "/shop/ops") as opened:
        yield opened


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def refreshed(page):
    """Wait until the page has shown an answer that it asked for after this call."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.resource_type == "fetch")


def press(page, spot):
    if page.evaluate("navigator.maxTouchPoints"):
        page.touchscreen.tap(1, 1)  # or two quick presses would be a double tap, which is ignored
        page.touchscreen.tap(*spot)
    else:
        page.mouse.click(*spot)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_an_operator_finds_a_failure_reads_it_and_mends_it(forked, new_page):
    served = forked(HANDLERS, env={"RECEIVER_ADMIN_TOKEN": "night-shift"})
    page = new_page(http_credentials={"username": "me", "password": "night-shift"})
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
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
    expect(page.get_by_role("status")).to_have_text(
        "Retried the run of refund for the task task-a. It is now succeeded"
    )

    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="failed 1").click()
    page.get_by_role("button", name="Discard all failed").click()
    expect(page.get_by_text("1 run of refund")).to_be_visible()
    page.get_by_role("link", name="Back").click()
    assert served.json("status")["runs"]["failed"] == 1
    page.get_by_role("button", name="Discard all failed").click()
    page.get_by_role("button", name="Discard 1 run").click()
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.wait_for_load_state()  # its styles are needed below
    assert eventually(lambda: served.lines("refunds")) == ["task-a"]

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert complaints == []
    assert all(url.startswith(served.admin_url) for url in requested)


@pytest.mark.parametrize(
    ("device", "label", "ledger_url"),
    [
        ("mouse", "Discard", "sqlite"),
        ("mouse", "Retry", "postgresql"),
        ("phone", "Discard", "postgresql"),
        ("phone", "Retry", "sqlite"),
        ("no script", "Discard", "sqlite"),
        ("no script", "Retry", "postgresql"),
    ],
    indirect=["ledger_url"],
)
def test_a_second_click_on_the_same_spot_hits_no_other_row(site, new_page, device, label):
    site.push(*(status(f"bad-{number}") for number in range(3)))
    page = new_page(**DEVICES[device])
    page.goto(f"{site.url}/runs?state=failed")
    press(page, spot := centre(button(page, label).first))
    expect(page.get_by_role("status")).to_contain_text("the run of refund for the task bad-2")
    page.wait_for_load_state()
    if device != "no script":
        refreshed(page)
    press(page, spot)
    if device != "no script":
        expect(page.get_by_role("status")).to_contain_text("Nothing was done")
    outcome = {"Discard": "discarded", "Retry": "succeeded"}[label]
    assert site.states() == {"bad-0": "failed", "bad-1": "failed", "bad-2": outcome}

    page.get_by_text("Continue" if device == "no script" else "Show", exact=True).click()
    expect(page.locator("td.lead")).to_have_text(["bad-1", "bad-0"])
    expect(button(page, label)).to_have_count(2)


@pytest.mark.parametrize(
    ("device", "ledger_url"),
    [("mouse", "postgresql"), ("phone", "sqlite")],
    indirect=["ledger_url"],
)
def test_a_new_row_does_not_move_the_one_that_is_aimed_at(site, new_page, device):
    site.push(status("t1", "canceled"))
    page = new_page(**DEVICES[device])
    page.goto(f"{site.url}/runs?state=held")
    spot = centre(button(page, "Discard"))
    if device == "mouse":
        page.mouse.move(*spot)
    site.push(status("t2", "canceled"))
    expect(page.get_by_role("link", name="held 2")).to_be_visible()  # the counts go on
    expect(page.get_by_role("alert")).to_contain_text("This page has changed")
    press(page, spot)
    expect(page.get_by_role("status")).to_contain_text("Discarded the run of pay for the task t1")
    refreshed(page)
    press(page, spot)
    refreshed(page)
    assert site.states() == {"t1": "discarded", "t2": "held"}
    if device == "mouse":
        page.mouse.move(0, 0)
        expect(page.locator("td.lead")).to_have_text(["t2"])


def test_a_retry_that_may_repeat_a_payment_asks_first(site, new_page):
    site.push(status("t1", "canceled"))
    page = new_page()
    page.goto(f"{site.url}/tasks/1")
    page.mouse.dblclick(*centre(button(page, "Discard")))
    expect(page.get_by_role("status")).to_contain_text("Discarded the run")
    button(page, "Retry").click()
    expect(page.get_by_text("This may repeat an effect")).to_be_visible()
    assert (site.states(), site.admin.payments) == ({"t1": "discarded"}, ["t1"])

    button(page, "Retry 1 run").click()
    expect(page.get_by_role("status")).to_contain_text("Retried the run")
    assert (site.states(), site.admin.payments) == ({"t1": "held"}, ["t1", "t1"])


def test_a_page_that_is_out_of_date_discards_nothing(site, new_page):
    site.push(status("worse"))
    page = new_page()
    page.goto(f"{site.url}/runs")
    button(page, "Live").click()
    site.call(site.admin.ledger.manual.retry, Selection(task_id="worse"))
    assert site.states() == {"worse": "failed"}  # again, after its second attempt
    button(page, "Discard").click()
    expect(page.get_by_role("status")).to_contain_text(
        "Nothing was done, because the run of refund for the task worse had changed"
    )
    assert site.states() == {"worse": "failed"}


def test_a_second_click_on_pause_does_not_resume_and_counts_go_on(site, new_page):
    page = new_page()
    page.goto(f"{site.url}/handlers")
    refund = row(page, "refund")
    page.mouse.click(*(spot := centre(button(refund, "Pause"))))
    expect(page.get_by_role("status")).to_have_text("refund is now paused")
    page.mouse.click(*spot)
    site.push(status("t1"))
    expect(refund.locator("[data-label=Waiting]")).to_have_text("1")
    assert site.states() == {"t1": "pending"}
    button(refund, "Resume").click()
    expect(page.get_by_role("status")).to_have_text("refund is now active")


def test_failed_sends_are_found_resent_and_discarded(site, new_page, agent):
    for key, http_status in {"refund-1": 401, "refund-2": 401, "refund-3": 504}.items():
        site.call(partial(site.admin.fail_to_send, agent, http_status, key, ref=f"of-{key}"))
    page = new_page()
    page.goto(site.url)
    page.get_by_role("link", name="2 sends").click()
    expect(row(page, "refund-2")).to_contain_text("the key has expired")
    expect(row(page, "refund-2")).to_contain_text("Refund refund-2 <img src=x")
    press(page, spot := centre(button(row(page, "refund-2"), "Discard")))
    expect(page.get_by_role("status")).to_contain_text("Discarded the send refund-2")
    press(page, spot)
    expect(page.get_by_role("status")).to_contain_text(
        "Nothing was done, because the send refund-2"
    )
    button(row(page, "refund-1"), "Resend").click()
    expect(page.get_by_role("status")).to_have_text(
        "Queued the send refund-1 to default. It is now queued"
    )

    page.get_by_role("link", name="all", exact=True).click()
    page.get_by_label("Part of a key or ref").fill("OF-refund-3")
    page.keyboard.press("Enter")
    expect(page.locator("td.lead")).to_have_text(["refund-3"])
    page.get_by_role("link", name="refund-3").click()
    button(page, "Resend").click()
    expect(page.get_by_text("The work may run twice")).to_be_visible()
    assert site.call(site.admin.ledger.reports.summary).sends["unsure"] == 1
    button(page, "Resend anyway").click()
    expect(page.get_by_role("status")).to_contain_text("Queued the send refund-3")
    site.call(site.admin.components.agents.scheduler("default").drain)
    expect(page.get_by_role("status")).to_contain_text("It is now sent")
    assert sorted(text.split()[1][-1] for text in agent.heard) == ["1", "1", "2", "3", "3"]


def test_an_answer_goes_only_to_the_question_that_was_read(site, new_page, agent):
    site.call(lambda: site.admin.app.send("form", key="k"))
    page = new_page()
    page.goto(f"{site.url}/tasks/1")
    expect(page.locator(".question pre")).to_contain_text('"approve": "<img src=x')
    page.get_by_label("Your answer").fill("yes")
    site.push(agent.set_state("t1", "input-required", {"text": f"Spend $5000? {MARKUP}"}))
    refreshed(page)
    button(page.locator(".question", has_text="approve"), "Send answer").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent")
    page.mouse.move(0, 0)

    expect(page.locator(".question")).to_have_text(re.compile(r"Spend \$5000\? <img src=x"))
    page.get_by_label("Your answer").fill("no,\nthanks")
    agent.status = 503
    button(page, "Send answer").click()
    expect(page.get_by_role("alert")).to_contain_text("the key has expired")
    agent.status = None
    button(page, "Send answer").click()  # the text is still there
    expect(page.get_by_role("status")).to_have_text(
        "Sent your answer to the task t1. It is now completed"
    )
    expect(page.locator(".question")).to_have_count(0)
    assert agent.heard == ["form", "no,\nthanks", "no,\nthanks"]


def test_cancel_asks_first_and_spares_a_task_that_has_moved_on(site, new_page, agent):
    site.call(lambda: site.admin.app.send("ask", key="k"))
    page = new_page()
    page.goto(f"{site.url}/tasks/1")
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_text("cannot be undone")).to_be_visible()
    site.push(agent.set_state("t1", "working"))
    button(page, "Cancel the task").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was done")
    page.get_by_role("link", name="Cancel").click()
    button(page, "Cancel the task").click()
    expect(page.get_by_role("status")).to_have_text(
        "Asked the agent to cancel the task t1. It is now canceled"
    )


def test_a_batch_shows_its_progress_and_failures_and_is_downloaded(site, new_page):
    site.call(site.admin.app.send_batch, "night", {"a": "Grüße", "=b": "fail", "c": "ask"})
    page = new_page()
    page.goto(f"{site.url}/batches")
    expect(row(page, "night")).to_contain_text("0 of 3")
    site.call(site.admin.components.agents.scheduler("default").drain)
    expect(row(page, "night")).to_contain_text("2 of 3")
    page.get_by_role("link", name="night").click()
    expect(page.locator("tbody tr")).to_have_text(re.compile(r"=b\s+failed\s+t\d\s+out of stock"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Results as CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [(each["ref"], each["state"]) for each in rows] == [
        ("a", "completed"),
        ("'=b", "failed"),
        ("c", "input-required"),
    ]


def test_a_refused_body_is_dismissed_after_a_question(site, new_page):
    site.push(b"[1]", b"{")
    page = new_page()
    page.goto(f"{site.url}/refused")
    button(row(page, "is not JSON"), "Dismiss").click()
    expect(page.get_by_text("deletes a body for good")).to_be_visible()
    button(page, "Dismiss 1 refused body").click()
    expect(page.get_by_role("status")).to_have_text("Dismissed 1 body.")
    assert [body.number for body in site.call(site.admin.ledger.reports.refused).items] == [1]


def test_keyboard_focus_outlasts_refreshes_and_actions(site, new_page):
    site.push(status("bad-0"), status("bad-1"))
    page = new_page()
    page.goto(f"{site.url}/tasks")
    page.keyboard.press("Tab")
    (link := page.get_by_role("link", name="bad-0")).focus()
    site.push(status("t1"))
    expect(page.get_by_role("link", name="t1")).to_be_visible()
    expect(link).to_be_focused()

    for path, task_id in {"/runs?state=failed": "bad-0", "/runs": "bad-1"}.items():
        page.goto(site.url + path)
        page.keyboard.press("Tab")
        button(row(page, task_id), "Discard").focus()
        site.push(status(f"worse-than-{path}"))
        refreshed(page)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"{task_id}. It is now discarded")
        refreshed(page)
        expect(page.locator("tr:focus-within")).to_contain_text(task_id)


@pytest.mark.parametrize("scripts", [True, False], ids=["script", "no-script"])
def test_a_retry_keeps_the_place_and_tells_of_a_new_failure(mounted, new_page, scripts):
    mounted.push(*(status("worse", "working", at=at) for at in range(90)), status("worse"))
    page = new_page(java_script_enabled=scripts)
    page.goto(f"{mounted.url}/tasks/1?after=50")
    button(page, "Retry").click()
    expect(page.get_by_role("status")).to_contain_text("Retried the run")
    expect(page.locator("#update-91 .run")).to_be_in_viewport()
    expect(page.get_by_text("Retried the run")).to_be_in_viewport()

    assert mounted.states() == {"worse": "failed"}
    if not scripts:
        page.reload()
    expect(page.get_by_role("status")).to_contain_text("is now failed after 2 attempts")


def test_a_refresh_leaves_selected_text_alone_and_says_so(mounted, new_page):
    page = new_page()
    page.goto(f"{mounted.url}/runs")
    page.get_by_role("heading").click(click_count=3)
    expect(page.get_by_role("alert")).to_contain_text("paused while text is selected")
    mounted.push(status("bad"))
    refreshed(page)
    expect(page.get_by_role("link", name="bad")).to_have_count(0)

    page.evaluate("getSelection().empty()")
    expect(page.get_by_role("link", name="bad")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_confirmation_page_notices_that_the_receiver_is_back(mounted, new_page):
    mounted.push(status("bad"))
    page = new_page()
    page.goto(f"{mounted.url}/runs/confirm?action=discard&state=failed")
    mounted.stop()
    button(page, "Discard 1 run").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    mounted.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    button(page, "Discard 1 run").click()
    expect(page.get_by_role("status")).to_have_text("Discarded 1 run.")


def test_without_the_server_the_page_says_so_and_stays(mounted, new_page):
    mounted.push(status("bad"))
    page = new_page()
    page.goto(address := f"{mounted.url}/runs")
    button(page, "Live").click()  # paused, so the click below is the first to meet the outage
    mounted.stop()
    button(page, "Discard").click()
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"does not answer\. This page shows the state at \d\d:\d\d:\d\d UTC")
    )
    expect(button(page, "Offline")).to_be_visible()
    page.get_by_role("link", name="Overview").click()

    mounted.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert (page.url, mounted.states()) == (address, {"bad": "failed"})


def test_a_change_that_the_server_refuses_says_why(mounted, new_page):
    page = new_page()
    page.goto(f"{mounted.url}/handlers")
    button(page, "Live").click()
    # As if the handler had been removed since the page was shown.
    page.locator("input[value=refund]").evaluate("input => input.value = 'removed'")
    button(row(page, "refund"), "Pause").click()
    expect(page.get_by_role("alert")).to_contain_text("There is no handler 'removed'")
    button(page, "Paused").click()
    expect(page.locator("input[value=refund]")).to_have_count(1)
    expect(page.get_by_role("alert")).to_contain_text("That did not work")

    button(row(page, "refund"), "Pause").click()
    expect(button(row(page, "refund"), "Resume")).to_be_visible()


def test_without_the_database_the_page_gives_the_reason(postgres, postgres_url, new_page):
    with open_site(postgres_url, "/ops") as site:
        page = new_page()
        page.goto(site.url)
        postgres.stop()
        try:
            expect(page.get_by_role("alert")).to_contain_text("PostgreSQL")
            expect(button(page, "Offline")).to_be_visible()
            page.get_by_role("link", name="Runs", exact=True).click()
            expect(page.get_by_role("heading")).to_have_text("Service Unavailable")
        finally:
            postgres.start()
        expect(page.get_by_text("No run matches")).to_be_visible()  # without a reload


def test_search_keeps_the_gone_filter_and_ignores_case(site, new_page):
    site.push(status("lost", "working"), status("known", "working"), ref="Überweisung")
    site.call(site.admin.ledger.following.mark_gone, "default", "lost")
    page = new_page()
    page.goto(site.url)
    page.get_by_role("link", name="1 task").click()
    page.get_by_label("Part of an id or ref").fill("überweisung")
    button(page, "Search").click()
    expect(page).to_have_url(re.compile("q="))
    expect(page.locator("td.lead")).to_have_text(["lost"])


def test_every_page_fits_a_phone(tmp_path, new_page, agent):
    app = Receiver()
    name = "shop.billing.handlers.refund_the_customer_and_notify_the_accounting_department"
    app.on_status("completed", name=name, max_attempts=1, rate="100/s")(lambda: {}["k" * 200])
    with open_site(tmp_path / "receiver.db", app=app, **with_agent(agent)) as site:
        site.push(artifact("t" * 100, "x" * 300), status("t" * 100), b"{", ref="r" * 100)
        site.call(lambda: site.admin.app.send("ask", key="a" * 200))
        site.call(site.admin.fail_to_send, agent, 504, "k" * 200)
        site.call(site.admin.app.send_batch, "b" * 200, {"r" * 200: "x"})
        digest = send_key("default", "k" * 200)
        page = new_page(**PHONE)
        for path in (
            *("/batches", "/batches/1"),
            *("/sends", f"/sends/{digest}", f"/sends/confirm?digest={digest}", "/tasks/2"),
            *("/runs", f"/runs?handler={name}&state=failed", "/tasks", "/tasks/1", "/handlers"),
            *("/agents", "/refused", "/runs/confirm?state=failed", "/", "/?span=7d"),
        ):
            page.goto(site.url + path)
            width, *edges = page.evaluate(WIDTH_AND_EDGES)
            assert width == 360, path
            assert all(0 < edge <= 360 for edge in edges), path

        heights = page.locator(".top nav a").evaluate_all("all => all.map(a => a.offsetHeight)")
        assert min(heights) >= 44
        dates = page.locator(".chart :is(.major, .minor):visible").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().toJSON())"
        )
        assert len(dates) >= 3
        assert all(a["right"] + 8 < b["left"] for a, b in itertools.pairwise(dates))


def test_the_page_that_asks_for_the_token_is_styled(tmp_path, new_page):
    with open_site(tmp_path / "receiver.db", admin_token="night-shift") as site:
        page = new_page(http_credentials={"username": "me", "password": "wrong"})
        assert page.goto(site.url).status == 401
        expect(page.get_by_text("Give admin_token")).to_have_css("text-align", "center")
