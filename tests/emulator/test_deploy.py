"""A deployment's whole life, through the real CDK CLI, with the starter settings and GPT-2."""

import json
from datetime import timedelta

import anthropic
import httpx
import jsonschema
import openai
import pytest

from tests.emulator.deployment import DOG_REQUEST, Deployment
from tests.fixtures.hub import DOG, DOG_PROMPT, DOG_TOKENS, TUTORIAL_REQUEST
from tests.fixtures.server import wait_for

CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}},
    "required": ["name", "big"],
    "additionalProperties": False,
}


def assert_json_and_tool_calls(app):
    body = {"input": "Paris, as JSON:", "schema": CITY, "length": 60, "temperature": 0}
    (text,) = app.caller()(body).json()["output"]
    jsonschema.validate(json.loads(text), CITY)
    body = {
        "messages": [{"role": "user", "content": "Look up Paris."}],
        "tools": [{"type": "function", "function": {"name": "look_up", "parameters": CITY}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    (choice,) = app.caller("v1/chat/completions")(body).json()["choices"]
    (called,) = (call["function"] for call in choice["message"]["tool_calls"])
    assert (choice["finish_reason"], called["name"]) == ("tool_calls", "look_up")
    jsonschema.validate(json.loads(called["arguments"]), CITY)


def assert_clients_need_only_the_url_and_the_key(app):
    def ask_openai(key):
        with openai.OpenAI(base_url=f"{app.url}/v1", api_key=key, max_retries=0) as client:
            return client.completions.create(
                model="gpt2", prompt=DOG_PROMPT, max_tokens=DOG_TOKENS, temperature=0
            )

    def ask_anthropic(key):
        with anthropic.Anthropic(base_url=app.url, api_key=key, max_retries=0) as client:
            messages = [{"role": "user", "content": "Hello"}]
            return client.messages.with_raw_response.create(
                model="gpt2", messages=messages, max_tokens=4
            )

    assert ask_openai(app.key).choices[0].text == DOG
    reply = ask_anthropic(app.key)
    assert "x-api-key" not in reply.http_request.headers
    assert 1 <= reply.parse().usage.output_tokens <= 4
    for ask, library in ((ask_openai, openai), (ask_anthropic, anthropic)):
        with pytest.raises(library.PermissionDeniedError, match="API key is missing or wrong"):
            ask("not-the-key-of-this-deployment")


def test_deploy_call_update_expire_deploy_again_and_tear_down(cloud, tmp_path):
    before = cloud.inventory()
    app = Deployment(cloud, tmp_path)
    app.run_app_py()
    app.deploy()
    call = app.caller()

    for headers, status in (({}, 401), ({"x-api-key": "not-the-key-of-this-deployment"}, 403)):
        refused = httpx.post(f"{app.url}/gettext", json=TUTORIAL_REQUEST, headers=headers)
        assert refused.status_code == status
    reply = call(TUTORIAL_REQUEST)
    assert reply.status_code == 200, reply.text
    assert reply.json()["input"] == TUTORIAL_REQUEST["input"]
    assert reply.json()["output"][0].strip()
    assert call().json()["output"] == [DOG]
    assert call(DOG_REQUEST | {"length": 61}).status_code == 200

    assert_json_and_tool_calls(app)
    assert_clients_need_only_the_url_and_the_key(app)

    # An update reaches the server, and starts the clock again.
    cloud.pass_time(timedelta(hours=23))
    app.settings["max_new_tokens"] = 60
    app.sagetext("deploy", "--yes", "--url", app.url)
    assert call(DOG_REQUEST | {"length": 61}).status_code == 400
    cloud.pass_time(timedelta(hours=23))
    assert cloud.fire_schedules("demo-gpt2") == ["not_due"]

    cloud.pass_time(timedelta(hours=2))
    assert cloud.fire_schedules("demo-gpt2") == ["deleting"]
    wait_for(lambda: not app.has_endpoint, "the endpoint stack to go")
    assert cloud.client("sagemaker").list_endpoints()["Endpoints"] == []
    gone = call()
    assert gone.status_code == 503
    assert "deploy" in gone.json()["error"]["message"]
    assert app.status()["last_teardown"]["reason"] == "expired"

    app.deploy_again()
    assert call().json()["output"] == [DOG]
    assert cloud.fire_schedules("demo-gpt2") == ["not_due"]
    assert len(cloud.codebuild.logs) == 1

    unused = {kind for kind, names in cloud.inventory().items() if not names > before[kind]}
    assert unused == {"list_tables", "list_web_acls", "list_ip_sets"}
    app.sagetext("teardown", "--all", "--yes")
    assert cloud.inventory() == before

    # The fixture fails on any call that its role does not allow, so it must have seen them.
    audited = {(role is None, asked) for role, asked in cloud.audit.seen}
    assert {(False, "sagemaker:InvokeEndpoint"), (True, "cloudformation:DeleteStack")} <= audited
