"""The deployed zip, unpacked and run with nothing but the standard library and boto3."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import httpx
import pytest

from sagetext.contract.sse import DONE, decode_events, encode_event
from sagetext.infra.zips import function_zip
from sagetext.local.loopback import loopback_environment
from tests.fixtures.server import PATIENCE, wait_for
from tests.server.calls import client

IN_THE_RUNTIME = ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3")


def link_runtime_packages(folder):
    for spec in map(importlib.util.find_spec, IN_THE_RUNTIME):
        source = Path((spec.submodule_search_locations or [spec.origin])[0])
        (folder / source.name).symlink_to(source)


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """Lambda's own variables."""
    task, runtime, programs = map(tmp_path_factory.mktemp, ("task", "runtime", "bin"))
    with zipfile.ZipFile(function_zip()) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, task)).chmod(entry.external_attr >> 16)
    link_runtime_packages(runtime)
    # -S leaves out every installed package, ours among them.
    (programs / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (programs / "python3").chmod(0o755)
    return {
        "PATH": f"{programs}{os.pathsep}{os.defpath}",
        "LAMBDA_TASK_ROOT": str(task),
        "LAMBDA_RUNTIME_DIR": str(runtime),
        "ENDPOINT_NAME": "demo-gpt2-endpoint",
    }


@pytest.fixture
def variables(sandbox, shared_stacks, stage_for, scripted_container):
    stage_for(scripted_container.url)
    return loopback_environment(sandbox, shared_stacks[1]["streamed"].runtime_url)


@pytest.fixture
def adapter(variables):
    """Stands in for Lambda Web Adapter: runs the handler, waits for it, and forwards events."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, task = f"http://127.0.0.1:{port}", variables["LAMBDA_TASK_ROOT"]

    def ready():
        assert function.poll() is None
        try:
            return client.get(f"{url}/").status_code < 500
        except httpx.ConnectError:
            return False

    def forward(path, body):
        context = {"requestId": "id-1", "stage": "stage", "path": f"/stage{path}"}
        headers = {"x-amzn-request-context": json.dumps(context)}
        return client.stream("POST", url + path, content=body, headers=headers)

    variables |= {"AWS_LWA_PORT": str(port)}
    with subprocess.Popen([f"{task}/stream.sh"], cwd=task, env=variables) as function:
        try:
            wait_for(ready, "the function to start")
            yield forward
        finally:
            function.kill()


def test_the_streaming_function_streams_behind_the_adapter(adapter, scripted_container):
    seen = threading.Event()

    def parts():
        yield encode_event({"text": "first"})
        yield encode_event({"text": "after" if seen.wait(PATIENCE) else "too late"})
        yield encode_event(DONE)

    scripted_container.stream(parts)
    with adapter("/gettext", '{"stream": true}') as reply:
        events = decode_events(reply.iter_bytes())
        assert next(events) == {"text": "first"}
        seen.set()
        assert list(events) == [{"text": "after"}, DONE]
    with adapter("/gettext", "") as refusal:
        assert refusal.status_code == 400
        assert json.loads(refusal.read())["error"]["request_id"] == "id-1"
    assert len(scripted_container.requests) == 1


def test_the_buffered_function_and_the_authorizer_answer_events(variables):
    script = """
import json, authorizer, proxy
asked = {"headers": {"Authorization": "Bearer key"}, "methodArn": "method"}
events = [("POST", "/gettext", '{"a": 1}'), ("GET", "/", None), ("GET", "/openapi.json", None)]
results = [proxy.handler({"httpMethod": m, "path": p, "body": b}, None) for m, p, b in events]
print(json.dumps([authorizer.handler(asked, None), *results]))
"""
    variables |= {"PYTHONPATH": variables["LAMBDA_RUNTIME_DIR"]}
    command, task = ["python3", "-c", script], variables["LAMBDA_TASK_ROOT"]
    output = subprocess.check_output(command, cwd=task, env=variables)
    decision, generated, page, schema = json.loads(output)
    assert decision["usageIdentifierKey"] == "key"
    assert json.loads(generated["body"]) == {"received": {"a": 1}}
    assert "Copy as curl" in page["body"]
    assert "/gettext" in json.loads(schema["body"])["paths"]
