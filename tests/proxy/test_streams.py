"""Streams through every hop: the container, event-stream frames, boto3, the Lambda, the gateway."""

import itertools
import json
import subprocess
import threading

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sagetext.client import Client
from sagetext.contract.sse import DONE, KEEP_ALIVE, decode_events, encode_event
from sagetext.proxy.messages import Reply
from sagetext.proxy.web import AbortReplyError
from tests.fixtures.engine import gpt2_tokenizer
from tests.fixtures.server import PATIENCE, wait_for
from tests.server.calls import client, events, post

EMOJI = [8582, 99, 247]
# " West", " and", " Streets", ".", a newline, "data", ":", and bytes that are no character alone.
TOKENS = [2688, 290, 27262, 13, 198, 7890, 25, 127, 102, *EMOJI]
STOPS = [" West and", "st", "Streets!", ".\n", "\n\n", "data:", "é", "🦙", "d W"]

PIECES = [{"text": "é\n\n🦙"}, {"text": "data: [DONE]"}]
STREAM = "".join(f"data: {json.dumps(one, ensure_ascii=False)}\n\n" for one in PIECES).encode()


def cut(data, sizes):
    sizes = itertools.cycle(sizes)
    while data:
        size = next(sizes)
        yield data[:size]
        data = data[size:]


@pytest.mark.slow
def test_the_joined_stream_is_the_unstreamed_text(
    scripted_engine, serve_engine, scripted_container, stage_for
):
    engine = scripted_engine([])
    server = serve_engine(engine)

    @settings(derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])
    @given(
        ids=st.lists(st.sampled_from(TOKENS) | st.integers(0, 50255), max_size=12),
        stops=st.lists(st.sampled_from(STOPS), max_size=2),
        sizes=st.lists(st.integers(1, 200), min_size=1, max_size=6),
    )
    @example(ids=EMOJI, stops=[], sizes=[1])
    @example(ids=EMOJI[:2], stops=[], sizes=[10_000])
    def check(ids, stops, sizes):
        def recut(request):
            return Reply(200, cut(post(f"{server}/gettext", request.body).content, sizes))

        engine.runner.ids, scripted_container.answer = ids, recut
        whole = ours.generate("x", stop_token=stops)
        assert "".join(ours.stream("x", stop_token=stops)) == whole
        unstopped = gpt2_tokenizer().decode(ids)
        assert not any(stop in whole for stop in stops)
        assert whole == unstopped or any(unstopped.startswith(whole + stop) for stop in stops)

    with Client(stage_for(scripted_container.url)) as ours:
        check()


@pytest.mark.parametrize("size", [1, 10_000])
def test_parts_of_any_size_give_the_same_events(scripted_url, scripted_container, size):
    scripted_container.stream(lambda: cut(KEEP_ALIVE + STREAM + encode_event(DONE), [size]))
    assert events(f"{scripted_url}/gettext", {}) == [*PIECES, DONE]


@pytest.mark.parametrize("dies", [True, False], ids=["connection-lost", "ends-early"])
def test_a_stream_that_fails_halfway_ends_with_an_error_event(stage_for, scripted_container, dies):
    def parts():
        yield STREAM + b'data: {"text": "hal'
        if dies:
            raise AbortReplyError

    scripted_container.stream(parts)
    url = stage_for(scripted_container.url)
    *pieces, last = events(f"{url}/gettext", {})
    assert pieces == PIECES
    assert last["error"]["type"] == "bad_gateway"
    assert events(f"{url}/generate", {})[-1]["error_type"] == "incomplete_generation"
    assert len(scripted_container.requests) == 2


def test_an_engine_that_fails_halfway_gives_one_error_event(
    scripted_engine, serve_engine, stage_for, mode
):
    url = stage_for(serve_engine(scripted_engine([2688, 290, MemoryError()])), mode)
    *pieces, last = events(f"{url}/gettext", {"input": "x"})
    assert "".join(piece["text"] for piece in pieces) == " West and"
    assert last["error"]["type"] == "internal"


def test_a_failure_before_the_first_event_keeps_its_status(scripted_url, scripted_container):
    scripted_container.reply(400, {"error": {"message": "`k` is wrong."}})
    refused = post(f"{scripted_url}/gettext", {"stream": True})
    assert (refused.status_code, refused.json()["error"]["message"]) == (400, "`k` is wrong.")


@pytest.mark.parametrize("stream", [True, False])
def test_no_reply_has_an_empty_body(scripted_url, scripted_container, stream):
    scripted_container.reply(200, b"")
    reply = post(f"{scripted_url}/gettext", {"stream": stream})
    assert (reply.status_code, reply.json()["error"]["type"]) == (502, "bad_gateway")


def test_with_streaming_off_the_events_come_in_one_piece(stage_for, scripted_container):
    scripted_container.stream(lambda: cut(STREAM + encode_event(DONE), [5]))
    reply = post(f"{stage_for(scripted_container.url, 'buffered')}/gettext", {"stream": True})
    assert int(reply.headers["content-length"]) == len(STREAM + encode_event(DONE))


def test_curl_shows_the_first_token_before_the_last_is_made(
    scripted_engine, serve_engine, stage_for, monkeypatch
):
    engine, shown = scripted_engine([2688, 290, 27262]), threading.Event()
    step = engine.runner.run

    def slow_step(pieces):
        if engine.runner.steps:
            shown.wait(PATIENCE)
        return step(pieces)

    monkeypatch.setattr(engine.runner, "run", slow_step)
    url = f"{stage_for(serve_engine(engine))}/gettext"
    command = ["curl", "-sN", "--noproxy", "*", url, "-d", '{"input": "x", "stream": true}']
    with subprocess.Popen(command, stdout=subprocess.PIPE) as curl:
        arriving = decode_events(curl.stdout)
        first, steps = next(arriving), len(engine.runner.steps)
        shown.set()
        *rest, last = arriving
    assert (first["text"], steps) == (" West", 1)
    assert ("".join(event["text"] for event in rest), last) == (" and Streets", DONE)


def test_a_caller_who_hangs_up_stops_the_work(scripted_engine, serve_engine, stage_for, capsys):
    engine = scripted_engine([2688] * 1000, delay=0.01)
    body = {"input": "x", "length": 1000, "stream": True}
    with client.stream("POST", f"{stage_for(serve_engine(engine))}/gettext", json=body) as reply:
        next(reply.iter_bytes())
    log = []

    def both_logged_it():
        log.append(capsys.readouterr().err)
        return "".join(log).count('"status": 499') == 2

    wait_for(both_logged_it, "the proxy and the server to see the hang-up", seconds=60)
    assert len(engine.runner.steps) < 1000
