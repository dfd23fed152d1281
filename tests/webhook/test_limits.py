"""Senders that are large, slow, many or odd."""

import base64
import gzip
import resource
import select
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime

import psutil
import pytest

from receiver.util.bounded_read import TooLarge, gunzip_bounded
from tests.server.forked import Forked
from tests.support import artifact, encode, eventually, status
from tests.webhook.wire import H2C, Wire, chunk, first_answered, head, request

TIGHT = """
    max_body_bytes = 4000
    max_header_bytes = 2000
    max_depth = 10
    max_id_length = 40

    [sources.limited]
    tokens = ["sample-token"]
    rate_limit = 2
"""

# Only for the tests of these timeouts: they would close httpx's connection as it is being reused.
# The two longer ones also run while a test is about to send, and must outlast a pause of ours.
IMPATIENT = """
    max_body_bytes = 4000
    header_timeout = "4s"
    body_timeout = "1s"
    idle_timeout = "4s"
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Forked(tmp_path_factory.mktemp("plain")) as sidecar:
        yield sidecar
        assert "Traceback" not in sidecar.output


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    with Forked(tmp_path_factory.mktemp("tight"), toml=TIGHT) as sidecar:
        yield sidecar
        assert "Traceback" not in sidecar.output


def trickle(wire, piece):
    """Send `piece` again and again until something comes back."""
    for _ in range(600):
        if select.select([wire.socket], [], [], 0.05)[0]:
            return
        with suppress(ConnectionError):
            wire.send(piece)
    pytest.fail("it waited for ever")


def test_a_12_mib_file_part_is_accepted(plain, task):
    payload = artifact(task)
    raw = base64.b64encode(bytes(12 * 2**20 - 1024)).decode()
    payload["artifactUpdate"]["artifact"]["parts"] = [{"raw": raw}]
    assert plain.push(payload).status_code == 202


def test_a_body_of_exactly_the_limit_is_accepted(tight, task):
    assert tight.push(encode(status(task)).ljust(4000)).status_code == 202
    assert tight.push(encode(status(task)).ljust(4001)).status_code == 413


def test_an_announced_excess_is_refused_before_it_is_sent(plain):
    with Wire(plain.port) as wire:
        assert wire.ask(head(16 * 2**20 + 1, "Expect: 100-continue")).status == 413


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize(("token", "code"), [("sample-token", 413), ("wrong", 401)])
def test_a_sender_that_writes_before_it_reads_sees_its_refusal(plain, connection, token, code):
    with Wire(plain.port) as wire:
        data = request(bytes(17 * 2**20), f"Connection: {connection}", token=token)
        assert wire.ask(data).status == code
        if connection == "close":
            assert wire.closed()
        else:
            assert wire.ask(request(b"{}")).status == 400


def an_endless_chunked_body_is_refused_and_cut_off(port):
    with Wire(port) as wire:
        assert wire.ask(head() + chunk(bytes(3000)) * 2).status == 413
        trickle(wire, chunk(bytes(3000)))
        assert wire.closed()


def a_slow_body_gets_408(port):
    with Wire(port) as wire:
        wire.send(head(4000))
        trickle(wire, b" ")
        assert wire.reply().status == 408
        assert wire.closed()


def slow_headers_get_408(port, earlier_requests):
    with Wire(port) as wire:
        for _ in range(earlier_requests):
            assert wire.ask(request(status("earlier"))).status == 202
        wire.send(b"POST /push HTTP/1.1\r\nX-Slow: ")
        trickle(wire, b"a")
        assert wire.reply().status == 408


def idle_connections_are_closed(port):
    with Wire(port) as silent, Wire(port) as used, Wire(port) as blank:
        assert used.ask(request(status("idle"))).status == 202
        assert blank.ask(request(status("idle"))).status == 200
        trickle(blank, b"\r\n")
        assert [wire.closed() for wire in (silent, used, blank)] == [True] * 3


def test_slow_and_idle_senders_are_cut_off(forked):
    running = forked(toml=IMPATIENT)
    with ThreadPoolExecutor(5) as pool:  # side by side, since each waits out a timeout
        checks = [
            pool.submit(an_endless_chunked_body_is_refused_and_cut_off, running.port),
            pool.submit(a_slow_body_gets_408, running.port),
            pool.submit(slow_headers_get_408, running.port, earlier_requests=0),
            pool.submit(slow_headers_get_408, running.port, earlier_requests=1),
            pool.submit(idle_connections_are_closed, running.port),
        ]
    for check in checks:
        check.result()
    assert "Traceback" not in running.output


@pytest.mark.parametrize(
    "data",
    [
        request(status(), "X-Large: " + "a" * 2000),
        request(status(), *["X: y"] * 400),
        request(status(), path="/push?" + "a" * 2000),
        b"POST /push HTTP/1.1\r\nX-Unfinished: " + b"a" * 2000,
    ],
    ids=["one", "many", "url", "unfinished"],
)
def test_large_headers_get_431(tight, data):
    with Wire(tight.port) as wire:
        assert wire.ask(data).json()["status"] == 431
        assert wire.closed()
    eventually(lambda: 431 in [event["status"] for event in tight.events("delivery.denied")])


def test_an_endless_trailer_gets_431(tight):
    with Wire(tight.port) as wire:
        wire.send(head() + chunk(b"{}") + b"0\r\nX-Trailer: ")
        trickle(wire, b"a" * 2001)
        assert wire.reply().status == 431


@pytest.mark.parametrize(
    "data",
    [b"\x16\x03\x01 hello", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", head(-1), head(9, path="/é")],
)
def test_what_is_not_a_request_for_us_gets_400(plain, data):
    with Wire(plain.port) as wire:
        assert wire.ask(data).json()["status"] == 400


def test_depth_and_id_length_are_settings(tight):
    deep = {"a": [[[[[[[[[[1]]]]]]]]]]}
    assert tight.push(status("deep", metadata=deep)).status_code == 400
    assert tight.push(status("x" * 41)).status_code == 400
    assert tight.push(status("x" * 40)).status_code == 202


def test_a_source_over_its_rate_gets_429_and_harms_no_other(tight, task):
    for _ in range(10):
        assert tight.push(status(task), source="limited", token="wrong").status_code == 401
    assert tight.push(status(task), source="limited").status_code == 202

    answers = [tight.push(status(task), source="limited") for _ in range(30)]
    refused = [answer for answer in answers if answer.status_code == 429]
    assert refused[0].headers["retry-after"] == "1"
    assert tight.push(status(task)).status_code == 202
    eventually(lambda: tight.push(status(task), source="limited").status_code == 200)


def test_waiting_bodies_are_bounded_and_given_back(forked):
    running = forked(
        toml="""
        max_body_bytes = 4000
        max_waiting_bytes = 4000
        """
    )
    body = encode(status()).ljust(4000)
    with Wire(running.port) as one, Wire(running.port) as other:
        one.send(head(4000))
        other.send(head(4000))
        assert running.push(body).status_code == 202

        one.send(body[:3000])
        other.send(body[:3000])
        assert first_answered(one, other).reply().status == 503
        assert running.push(body).status_code == 503
        assert running.push(status()).status_code == 200
    eventually(lambda: running.push(body).status_code == 200)
    assert [running.push(bytes(4000)).status_code for _ in range(3)] == [400] * 3


@pytest.mark.parametrize("framing", ["whole", "late", "chunked", "bytewise"])
def test_an_upgrade_request_keeps_its_body(plain, task, framing):
    body = encode(status(task))
    pieces = {
        "whole": [request(body, *H2C)],
        "late": [head(len(body), *H2C), body],
        "chunked": [head(None, *H2C) + chunk(body[:9]), chunk(body[9:]) + chunk(b"")],
        "bytewise": [bytes([byte]) for byte in request(body, *H2C)],
    }[framing]
    with Wire(plain.port) as wire:
        for piece in pieces:
            plain.http.get("/healthz")  # so that the pieces are read one by one
            wire.send(piece)
        assert wire.reply().status == 202
        assert wire.ask(request(body, *H2C)).status == 200


def test_pipelined_requests_are_answered_in_order(plain, task):
    first, second = request(status(task, "working"), *H2C), request(status(task))
    with Wire(plain.port) as wire:
        wire.send(first + first + second + request(b"{}", token="wrong") + second * 600)
        assert [wire.reply().status for _ in range(604)] == [202, 200, 202, 401] + [200] * 600


def test_a_flood_of_pipelined_requests_is_cut_off(plain):
    with Wire(plain.port) as wire:
        wire.send(b"GET / HTTP/1.1\r\n\r\n" * 1500)
        assert wire.closed()
    assert plain.http.get("/healthz").status_code == 200


def test_expect_100_continue_is_honoured(plain, task):
    body = encode(status(task))
    with Wire(plain.port) as wire:
        assert wire.ask(head(len(body), "Expect: 100-continue")).status == 100
        assert wire.ask(body).status == 202


def test_a_sender_that_closes_its_side_is_still_answered(plain, task):
    with Wire(plain.port) as wire:
        wire.send(request(status(task)))
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.reply().status == 202
        assert wire.closed()


def test_a_body_that_was_cut_off_is_not_recorded(plain, task):
    body = encode(status(task))
    with Wire(plain.port) as wire:
        wire.send(head(len(body) + 1) + body)
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.closed()
    assert plain.push(body).status_code == 202


@pytest.mark.parametrize(
    "data",
    [request(status("dated")), request(b"", token="x"), b"GET /healthz HTTP/1.1\r\n\r\n", b"\0"],
)
def test_every_answer_has_a_date(plain, data):
    with Wire(plain.port) as wire:
        assert parsedate_to_datetime(wire.ask(data).headers["date"]).year >= 2025


def test_a_gzip_body_is_the_same_delivery_and_has_the_same_limit(tight, task):
    def push(body, encoding="gzip"):
        return tight.push(body, headers={"Content-Encoding": encoding}).status_code

    body = encode(status(task))
    assert push(gzip.compress(body.ljust(4001))) == 413
    assert push(gzip.compress(body.ljust(4000))) == 202
    assert push(gzip.compress(body[:9]) + gzip.compress(body[9:]), "X-GZip") == 200
    assert push(body, "identity") == 200
    assert push(gzip.compress(body)[:-5]) == 400
    assert push(gzip.compress(b"") * 100 + gzip.compress(body)) == 400


@pytest.mark.parametrize("encoding", ["br", "deflate", "gzip, gzip"])
def test_another_encoding_gets_415(plain, task, encoding):
    answer = plain.push(status(task), headers={"Content-Encoding": encoding})
    assert (answer.status_code, answer.headers["accept-encoding"]) == (415, "gzip")


def test_a_gzip_body_is_not_expanded_beyond_the_limit():
    compressed = gzip.compress(bytes(64 * 2**20), compresslevel=1)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            gunzip_bounded(compressed, 2**20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20


def test_decompressed_bodies_give_their_room_back(forked):
    running = forked(toml="max_body_bytes = 4000\nmax_waiting_bytes = 4000")
    headers = {"Content-Encoding": "gzip"}
    for size, code in [(4000, 202), (4001, 413), (4000, 200), (4000, 200)]:
        body = gzip.compress(encode(status()).ljust(size))
        assert running.push(body, headers=headers).status_code == code


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_running_out_of_file_descriptors_is_logged(forked):
    running = forked()
    pid = running.process.pid
    limit = psutil.Process(pid).num_fds() + 10
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(Wire(running.port))
        assert eventually(lambda: running.events("server.out_of_files"))[0]["limit"] == limit
    eventually(lambda: psutil.Process(pid).num_fds() < limit - 5)
    with Wire(running.port) as wire:
        assert wire.ask(request(status())).status == 202
