"""docs/dashboard.md lists the pages and metrics that there are."""

import re

from prometheus_client.parser import text_string_to_metric_families

from receiver.admin.context import WorkersStatus
from receiver.settings import Source
from tests.admin.client import open_admin
from tests.support import ROOT, status

MANUAL = (ROOT / "docs" / "dashboard.md").read_text("utf-8")


async def test_it_lists_every_tab_and_only_routes_that_exist(tmp_path):
    async with open_admin(tmp_path / "receiver.db") as admin:
        overview = await admin.page("/")
        tabs = re.findall(r'href="\.(/\w*)"', overview.html.split("nav>")[1])
        assert re.findall(r"(?m)^\| `(/\w*)`", MANUAL) == tabs
        for path in set(re.findall(r"`(/[\w-]*)`", MANUAL)):
            answer = await admin.get("/api/openapi.json" if path == "/api" else path)
            assert answer.status_code == (405 if path == "/push-configs" else 200), path


async def test_it_lists_every_metric_with_its_labels(tmp_path):
    sources = {"default": Source(), "idle": Source(agent="http://127.0.0.1:1")}
    async with open_admin(tmp_path / "receiver.db", sources=sources) as admin:
        admin.context.workers = lambda: WorkersStatus(workers=[])
        await admin.push(status())
        text = (await admin.get("/metrics")).text
    served = {
        family.name + "_total" * (family.type == "counter"): set(family.samples[-1].labels)
        for family in text_string_to_metric_families(text)
        if not family.name.startswith("process_")
    }
    listed = re.findall(r"`(receiver_\w+)(?:\{(.*?)\})?`", MANUAL)
    assert {name: set(re.findall(r"\w+", labels)) for name, labels in listed} == served
    assert set(re.findall(r"receiver_\w+", MANUAL)) == set(served)
