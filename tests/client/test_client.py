import hashlib
import hmac
import json
import re
import socket

import boto3
import pytest

from sagetext.client import ChatReply, Client, RequestError, run
from sagetext.client.transport import gateway_region, stage_url
from sagetext.contract.errors import SagetextError
from sagetext.contract.sse import encode_event

TEXT = " West and Streets"


def test_it_generates_streams_and_chats(west_url):
    with Client(west_url) as client:
        assert client.generate("x", seed=None) == TEXT
        assert client.generate_many("x", 2, length=1) == [" West", " West"]
        assert "".join(client.stream("x", stop_token=" Streets")) == " West and"
        first, pieces = client.chat("Hi"), []
        second = client.chat("And?", first.history, on_text=pieces.append, length=1)
    assert first == ChatReply(TEXT.strip(), ["Hi", TEXT.strip()])
    assert second == ChatReply("".join(pieces), ["Hi", TEXT.strip(), "And?", "West"])


def test_a_refusal_carries_the_servers_words(west_url):
    with Client(west_url) as client:
        with pytest.raises(RequestError, match="Did you mean 'length'") as refusal:
            list(client.stream("x", lenght=1))
        with pytest.raises(RequestError, match="list of strings"):
            client.chat("Hi", personality="['i like tea .']")
        with pytest.raises(RequestError, match="surrogate"):
            client.generate("\ud83e")
        for path in ("/generate", "/v1/completions", "/v2/models/demo-gpt2/infer"):
            with pytest.raises(RequestError, match="is required"):
                client.request("POST", path, {})
    assert (refusal.value.status, refusal.value.type) == (400, "invalid_request")
    assert refusal.value.request_id in str(refusal.value)


def test_a_busy_endpoint_says_when_to_retry(stage_for, scripted_container):
    scripted_container.reply(429, {"error": "Full.\x1b[2J"})
    with Client(stage_for(scripted_container.url)) as client, pytest.raises(RequestError) as busy:
        client.generate("x")
    assert (busy.value.status, busy.value.retry_after, busy.value.message) == (429, 1, "Full. [2J")
    assert len(scripted_container.requests) == 1


def test_a_stream_that_breaks_gives_its_text_and_then_raises(stage_for, scripted_container):
    scripted_container.reply(200, encode_event({"text": "half"}))
    for url, words in [
        (stage_for(scripted_container.url), "broke off"),
        (scripted_container.url, "stopped before its end"),
    ]:
        with Client(url) as client:
            stream = client.stream("x")
            assert next(stream) == "half"
            with pytest.raises(RequestError, match=words):
                next(stream)


def test_the_wrong_server_or_none_is_explained(scripted_container):
    scripted_container.reply(200, b"<html>")
    with Client(scripted_container.url) as client, pytest.raises(RequestError, match="as a sage"):
        client.generate("x")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(f"http://127.0.0.1:{closed.getsockname()[1]}/stage")
        with client, pytest.raises(RequestError, match="Cannot reach"):
            client.generate("x")


@pytest.mark.parametrize("ending", ["", "/", "/gettext", "/gettext/ \n"])
def test_a_url_is_taken_as_people_paste_it(ending):
    assert stage_url(f" http://127.0.0.1:1/stage{ending}", "gettext") == "http://127.0.0.1:1/stage"


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:8000/stage", "http://", "http://a/b?c", "http://[x", "http://a:80000"]
)
def test_what_is_no_url_is_refused(url):
    with pytest.raises(SagetextError, match="not a stage URL"):
        Client(url)


def test_the_signing_region_comes_from_the_gateways_address():
    assert gateway_region("https://a1.execute-api.eu-west-3.amazonaws.com/stage") == "eu-west-3"
    assert gateway_region("https://text.example/a.execute-api.b.c") is None


def test_a_deployment_is_found_by_name(deployed, start_stack, scripted_container):
    stack = start_stack(scripted_container.url, api_key="partner-value", resource="write")
    deployed(Url=f"{stack.url}/", Auth="key", Resource="write")
    scripted_container.reply(200, {"output": ["text"]})
    with Client.for_deployment("demo-gpt2", key_name="partner") as client:
        assert client.generate("x") == "text"
    with pytest.raises(RequestError, match="missing or wrong"):
        run("demo-gpt2", "x")
    deployed(KeyIdDefault="partner")
    assert run("demo-gpt2", {"any": [1]}) == ["text"]
    assert json.loads(scripted_container.requests[-1].body) == {"input": {"any": [1]}}
    with pytest.raises(SagetextError, match="no deployment 'other'"):
        run("other", "x")


def signature_of(request, secret, scope, signed):
    """Signature Version 4, worked out without botocore."""
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";"))
    body = hashlib.sha256(request.body).hexdigest()
    canonical = "\n".join([request.method, request.path, "", headers, signed, body])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, digest])
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def test_under_iam_requests_are_signed(deployed, scripted_container):
    url = f"{scripted_container.url}/stage"
    deployed(Url=url, Auth="iam")
    scripted_container.reply(200, {"output": ["text"]})
    temporary = boto3.Session("id", "secret", "token", "eu-west-3")
    for client, secret, region in [
        (Client.for_deployment("demo-gpt2"), "test", "us-east-1"),
        (Client(url, session=temporary), "secret", "eu-west-3"),
    ]:
        with client:
            client.generate("é")
        request = scripted_container.requests[-1]
        pattern = r"AWS4-HMAC-SHA256 Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        scope, signed, signature = re.fullmatch(pattern, request.headers["authorization"]).groups()
        assert scope.endswith(f"/{region}/execute-api/aws4_request")
        assert signature == signature_of(request, secret, scope, signed)
    assert request.headers["x-amz-security-token"] == "token"
