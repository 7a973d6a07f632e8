"""The `timeout` setting: our own 504, and replies that take longer than AWS's usual limits."""

import time

import pytest

from sagetext.contract.attributes import HEADER, decode_attributes
from sagetext.contract.deadlines import MIN_TIMEOUT
from sagetext.contract.sse import encode_event
from tests.server.calls import client, events, post, refusal

pytestmark = pytest.mark.slow

WEST = 2688


def test_a_silent_container_gets_our_504_and_no_retry(start_stack, scripted_container):
    def never(request):
        scripted_container.released.wait()
        return scripted_container.echo(request)

    scripted_container.answer = never
    reply = post(f"{start_stack(scripted_container.url, timeout=MIN_TIMEOUT).url}/gettext", {})
    scripted_container.released.set()
    assert reply.status_code == 504
    # The gateway's own 504 could not give the number.
    assert "`timeout` setting, 3s" in reply.json()["error"]["message"]
    assert reply.headers["x-should-retry"] == "false"
    assert len(scripted_container.requests) == 1


def test_a_trickle_cannot_outlast_the_deadline(start_stack, scripted_container):
    def trickle():
        while not scripted_container.released.wait(0.05):
            yield encode_event({"text": "."})

    scripted_container.stream(trickle)
    url = start_stack(scripted_container.url, timeout=MIN_TIMEOUT, streaming=True).url
    *pieces, last = events(f"{url}/gettext", {})
    assert pieces
    assert "`timeout` setting, 3s" in last["error"]["message"]


def test_the_model_stops_at_the_deadline(start_stack, scripted_engine, serve_engine):
    engine = scripted_engine([WEST] * 1000, delay=0.02)
    url = start_stack(serve_engine(engine), timeout=MIN_TIMEOUT).url
    assert "`timeout`" in refusal(f"{url}/gettext", {"input": "x", "length": 1000}, 504)
    steps = len(engine.runner.steps)
    time.sleep(0.2)
    # The step in progress may finish.
    assert len(engine.runner.steps) <= steps + 1


def test_a_long_timeout_reaches_the_model_on_generation_routes(start_stack, scripted_container):
    url = start_stack(scripted_container.url, timeout=55).url
    post(f"{url}/gettext", {}).raise_for_status()
    client.get(f"{url}/v1/models").raise_for_status()
    generating, listing = (
        int(decode_attributes(request.headers[HEADER.lower()])["time_left_ms"]) / 1000
        for request in scripted_container.requests
    )
    assert 29 < generating <= 53
    assert listing <= 27


class TestPastThePlainInvocationLimit:
    """SageMaker's 60 s is shrunk to less than the generation takes."""

    @pytest.fixture
    def url_with(self, start_stack, scripted_engine, serve_engine):
        def start(timeout, ids=(WEST,) * 6, limit=1):
            stack = start_stack(serve_engine(scripted_engine(ids, delay=0.2)), timeout=timeout)
            stack.runtime.plain_limit = limit
            return f"{stack.url}/gettext"

        return start

    def test_a_plain_invocation_is_cut_short(self, url_with):
        assert "`timeout`" in refusal(url_with(60, limit=0.2), {"input": "x"}, 504)

    def test_a_longer_timeout_outlasts_it(self, url_with):
        assert post(url_with(120), {"input": "x"}).json()["output"] == [" West" * 6]

    def test_errors_keep_their_status(self, url_with):
        url = url_with(120, [WEST, MemoryError()], limit=60)
        assert "`k`" in refusal(url, {"input": "x", "k": -2}, 400)
        assert "model failed" in refusal(url, {"input": "x"}, 500)
