"""The long runs on sends, in a small form."""

import pytest

from tests.crash.sends import WEIGHTS, lose_answers, many_prompts

FAULTS = list(WEIGHTS)
QUICK_SETTINGS = """
send_wait = "0.3s"
reconcile_after = "1s"
"""


@pytest.fixture(params=["sqlite", "postgresql"])
def cluster(request):
    if request.param == "sqlite":
        return None
    request.getfixturevalue("postgres_url")  # which starts it again if a test has stopped it
    return request.getfixturevalue("postgres")


async def test_prompts_and_their_batch_run_once_through_kills_and_an_outage(tmp_path, cluster):
    quick = {"down_for": 0.5, "settings": QUICK_SETTINGS}
    result = await many_prompts(tmp_path, 80, cluster, as_batch=True, **quick)
    assert result["results handled"] > 0
    assert result["batch handler runs"] == 1


async def test_lost_answers_and_kills_start_no_work_twice(tmp_path):
    result = await lose_answers(tmp_path, ["drop_the_answer"] * 3 + FAULTS, 1, timeout=1)
    assert result["unsure, started (neither)"] > 0
    assert result["unsure, started (lists)"] == 0


async def test_behind_the_guard_every_send_is_handled_once(tmp_path):
    result = await lose_answers(tmp_path, FAULTS, 1, kinds=("guarded",), timeout=1)
    assert result["results handled"] == result["sends"] > 0


async def test_the_audit_finds_work_that_was_started_twice(tmp_path):
    with pytest.raises(AssertionError, match="work started twice"):
        await lose_answers(tmp_path, ["drop_the_answer"], 1, kinds=("neither",), if_unsure="resend")
