"""What the webhook's listener answers besides pushes."""

import pytest

from tests.server.forked import Forked
from tests.support import status

TOML = """
    keep_keys = "30d"
    max_body_bytes = "1MiB"

    [sources.retrying]
    tokens = ["other-token"]
    repeated_chunks = "collapse"
    rate_limit = 50
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Forked(tmp_path_factory.mktemp("pages"), toml=TOML) as sidecar:
        yield sidecar


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes_need_no_token(shared, method, path):
    assert shared.http.request(method, path).status_code == 200


@pytest.mark.parametrize("path", ["/push", "/push/retrying"])
def test_a_validation_token_is_echoed_as_plain_text(shared, path):
    token = "<script>é\r\n&</script>"
    answer = shared.http.get(path, params={"validationToken": token})
    assert (answer.status_code, answer.text) == (200, token)
    assert answer.headers["content-type"].startswith("text/plain")
    assert answer.headers["x-content-type-options"] == "nosniff"


def test_the_rules_in_force_are_stated(shared):
    text = shared.http.get("/idempotency").text
    for phrase in ("30 days", "7 days", "1,048,576 bytes", "10,000 deliveries", "2 seconds"):
        assert phrase in text
    assert "retrying" not in text

    own = shared.http.get("/idempotency?source=retrying").text
    assert "50 deliveries" in own
    assert "equals the one before" in own
    assert "equals the one before" not in text


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [
        ("GET", "/", 404),
        ("GET", "/metrics", 404),
        ("POST", "/push-configs", 404),
        ("POST", "/push/nobody", 404),
        ("POST", "/push/retrying/more", 404),
        ("POST", "/push/%00%ff", 404),
        ("GET", "/push/nobody?validationToken=x", 404),
        ("GET", "/idempotency?source=nobody", 404),
        ("GET", "/push", 405),
        ("PUT", "/push", 405),
        ("POST", "/healthz", 405),
    ],
)
def test_all_else_is_a_problem_document(shared, method, path, code):
    answer = shared.http.request(method, path)
    assert answer.status_code == answer.json()["status"] == code
    assert answer.headers["content-type"] == "application/problem+json"
    assert ("allow" in answer.headers) == (code == 405)


def test_a_trailing_slash_and_the_default_name_lead_to_the_default_source(shared, task):
    answers = [shared.push(status(task), source=name) for name in (None, "", "default")]
    assert [answer.status_code for answer in answers] == [202, 200, 200]
