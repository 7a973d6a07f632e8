"""Keys, the bearer bridge and CORS."""

import re

import pytest

from sagetext.contract.routes import ROUTES
from sagetext.proxy.bearer import authorize
from tests.server.calls import client

KEY = "k" * 40
SITE = "https://app.example"


def test_only_the_two_pages_are_keyless(start_stack, scripted_container, mode):
    url = start_stack(scripted_container.url, api_key=KEY, streaming=mode == "streamed").url
    calls = [(route.method, re.sub(r"\{.*?\}", "1", route.path)) for route in ROUTES]
    calls += [("GET", "/unknown"), ("POST", "/"), ("OPTIONS", "/gettext")]
    for headers in ({}, {"x-api-key": "wrong"}, {"authorization": f"Bearer {KEY}"}):
        replies = {
            (method, path): client.request(method, url + path, json={}, headers=headers)
            for method, path in calls
        }
        let_in = {call for call, reply in replies.items() if reply.status_code != 403}
        assert let_in == {("GET", "/"), ("GET", "/openapi.json")}
    advice = replies["POST", "/gettext"].json()["error"]["message"]
    assert "x-api-key" in advice and 'auth = "bearer"' in advice
    assert not scripted_container.requests
    assert client.post(f"{url}/gettext", json={}, headers={"X-API-Key": KEY}).status_code == 200


def test_bearer_takes_the_key_from_either_header(start_stack, scripted_container):
    url = start_stack(scripted_container.url, api_key=KEY, bearer=True).url
    for headers, status in [
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer unused"}, 200),
        ({"authorization": "Bearer wrong"}, 403),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({}, 401),
    ]:
        assert client.post(f"{url}/gettext", json={}, headers=headers).status_code == status


def test_the_authorizer_hands_the_key_to_the_usage_plan():
    result = authorize({"headers": {"Authorization": f"Bearer {KEY}"}, "methodArn": "the-method"})
    assert result["usageIdentifierKey"] == KEY
    assert result["policyDocument"]["Statement"] == [
        {"Effect": "Allow", "Action": "execute-api:Invoke", "Resource": "the-method"}
    ]
    # The principal appears in the gateway's logs.
    assert KEY not in result["principalId"]


@pytest.mark.parametrize("headers", [None, {"x-api-key": "k" * 129}, {"x-api-key": "clé"}])
def test_what_cannot_be_a_key_gets_the_one_message_that_means_401(headers):
    with pytest.raises(Exception, match=r"^Unauthorized$"):
        authorize({"headers": headers, "methodArn": "the-method"})


def test_cors_is_off_unless_origins_are_listed(scripted_url):
    reply = client.post(f"{scripted_url}/gettext", json={}, headers={"origin": SITE})
    assert not [name for name in reply.headers if name.startswith("access-control")]


def test_a_listed_origin_can_ask_first_and_read_every_reply(start_stack, scripted_container, mode):
    options = {"api_key": KEY, "cors_origins": [SITE], "streaming": mode == "streamed"}
    url = start_stack(scripted_container.url, **options).url + "/gettext"
    asked = {"origin": SITE, "access-control-request-headers": "x-api-key,x-stainless-os"}
    keyed = {"origin": SITE, "x-api-key": KEY}
    replies = [
        client.options(url, headers=asked),
        client.post(url, json={}, headers=keyed),
        client.post(url, content="{", headers=keyed),
        client.post(url, json={}, headers={"origin": SITE}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 400, 403]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {SITE}
    assert replies[0].headers["access-control-allow-headers"] == "x-api-key,x-stainless-os"
    assert len(scripted_container.requests) == 1
    stranger = client.post(url, json={}, headers=keyed | {"origin": SITE + ".org"})
    assert "access-control-allow-origin" not in stranger.headers
