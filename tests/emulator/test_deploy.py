"""A deployment's whole life, through the real CDK CLI, with the starter settings and GPT-2."""

import json
from datetime import timedelta

import httpx
import jsonschema

from tests.emulator.deployment import DOG_REQUEST, Deployment
from tests.fixtures.hub import DOG, TUTORIAL_REQUEST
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


def test_deploy_call_update_expire_deploy_again_and_tear_down(cloud, tmp_path):
    before = cloud.inventory()
    app = Deployment(cloud, tmp_path)
    app.deploy()
    call = app.caller()

    for headers in ({}, {"x-api-key": "not-the-key-of-this-deployment"}):
        refused = httpx.post(f"{app.url}/gettext", json=TUTORIAL_REQUEST, headers=headers)
        assert refused.status_code == 403
    reply = call(TUTORIAL_REQUEST)
    assert reply.status_code == 200, reply.text
    assert reply.json()["input"] == TUTORIAL_REQUEST["input"]
    assert reply.json()["output"][0].strip()
    assert call().json()["output"] == [DOG]
    assert call(DOG_REQUEST | {"length": 61}).status_code == 200

    assert_json_and_tool_calls(app)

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

    assert all(names > before[kind] for kind, names in cloud.inventory().items())
    app.sagetext("teardown", "--all", "--yes")
    assert cloud.inventory() == before

    # The fixture fails on any call that its role does not allow, so it must have seen them.
    audited = {(role is None, asked) for role, asked in cloud.audit.seen}
    assert {(False, "sagemaker:InvokeEndpoint"), (True, "cloudformation:DeleteStack")} <= audited
