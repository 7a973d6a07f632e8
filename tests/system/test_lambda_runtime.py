"""The deployed zip, on AWS's own Lambda runtime interface emulator and runtime interface client."""

import contextlib
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import boto3
import httpx
import pytest

from sagetext.infra.zips import function_zip
from sagetext.local.loopback import loopback_environment
from sagetext.local.runtime import LocalRuntime
from tests.emulator.cloud import free_ports
from tests.fixtures.server import wait_for
from tests.fixtures.tools import pinned_python
from tests.proxy.test_functions import link_runtime_packages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="AWS builds the emulator for Linux")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """The emulator's command, and the variables of a runtime that holds only boto3."""
    python = pinned_python("lambda", Path(__file__).parent / "servers" / "lambda.txt")
    task, packages, programs = map(tmp_path_factory.mktemp, ("task", "runtime", "bin"))
    zipfile.ZipFile(function_zip()).extractall(task)
    link_runtime_packages(packages)
    machine = {"aarch64": "arm64"}.get(platform.machine(), "x86_64")
    (shipped,) = python.parents[1].glob(f"lib/*/*/samcli/local/rapid/aws-lambda-rie-{machine}")
    emulator = Path(shutil.copy(shipped, programs))
    emulator.chmod(0o755)
    variables = {"PATH": os.defpath, "PYTHONPATH": str(packages), "LAMBDA_TASK_ROOT": str(task)}
    return emulator, python, variables


@pytest.fixture
def deploy(runtime, synthesize):
    """`deploy(stack, handler, aws_url)` starts that function as its template configures it."""
    emulator, python, base = runtime

    def start(stack, handler, aws_url):
        functions = synthesize(auth="bearer")[stack].all("Lambda::Function")
        (function,) = (each for each in functions if each["Handler"] == handler)
        variables = loopback_environment(base, aws_url)
        variables |= function.get("Environment", {}).get("Variables", {})
        port, api_port = free_ports(2)
        command = [emulator, "--runtime-interface-emulator-address", f"127.0.0.1:{port}"]
        command += ["--runtime-api-address", f"127.0.0.1:{api_port}"]
        process = subprocess.Popen(
            [*command, python, "-m", "awslambdaric", handler],
            cwd=base["LAMBDA_TASK_ROOT"],
            env=variables,
            start_new_session=True,
        )
        started.callback(process.wait)
        started.callback(process.send_signal, signal.SIGTERM)

        def listening():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(listening, "the Lambda emulator")
        url = f"http://127.0.0.1:{port}/2015-03-31/functions/function/invocations"
        return lambda event: httpx.post(url, json=event, timeout=120, trust_env=False).json()

    with contextlib.ExitStack() as started:
        yield start


@pytest.fixture
def ask(scripted_container):
    """Sends a custom resource CloudFormation's request, and gives the answer that it uploads."""

    def request(invoke, kind, properties):
        ids = {"StackId": "stack", "RequestId": "request", "LogicalResourceId": "Resource"}
        event = ids | {"RequestType": kind, "ResponseURL": f"{scripted_container.url}/answer"}
        assert invoke(event | {"ResourceProperties": properties}) is None
        return json.loads(scripted_container.requests[-1].body)

    return request


def test_the_proxy_relays_a_request_and_serves_its_pages(deploy, scripted_container):
    with LocalRuntime(scripted_container.url, "demo-gpt2-endpoint") as sagemaker:
        invoke = deploy("Api", "proxy.handler", sagemaker.url)
        event = {"resource": "/{proxy+}", "pathParameters": {"proxy": "gettext"}}
        result = invoke(event | {"httpMethod": "POST", "body": '{"input": "é"}'})
        assert result["statusCode"] == 200, result
        assert json.loads(result["body"]) == {"received": {"input": "é"}}
        schema = invoke({"httpMethod": "GET", "resource": "/openapi.json"})
        assert "/gettext" in json.loads(schema["body"])["paths"]


def test_the_authorizer_fails_with_the_one_message_that_means_401(deploy, moto_url):
    invoke = deploy("Api", "authorizer.handler", moto_url)
    event = {"methodArn": "method", "headers": {"Authorization": "Bearer key"}}
    assert invoke(event)["usageIdentifierKey"] == "key"
    assert invoke(event | {"headers": None})["errorMessage"] == "Unauthorized"


def test_the_custom_resources_answer_cloudformation(deploy, ask, moto_url):
    group = "/aws/sagemaker/Endpoints/lambda-runtime"
    retention = deploy("Endpoint", "log_retention.handler", moto_url)
    assert ask(retention, "Create", {"LogGroupNames": [group], "Days": "3"})["Status"] == "SUCCESS"
    logs = boto3.client("logs", endpoint_url=moto_url)
    assert (
        logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"][0]["retentionInDays"] == 3
    )

    s3 = boto3.client("s3", endpoint_url=moto_url)
    s3.create_bucket(Bucket="lambda-runtime")
    s3.put_object(Bucket="lambda-runtime", Key="model.tar.gz")
    job = deploy("Image", "job.handler", moto_url)
    assert ask(job, "Delete", {"Bucket": "lambda-runtime"})["Status"] == "SUCCESS"
    assert s3.list_objects_v2(Bucket="lambda-runtime")["KeyCount"] == 0


def test_the_teardown_function_looks_at_its_deployment(deploy, moto_url):
    assert deploy("Teardown", "teardown.handler", moto_url)({}) == "no_endpoint"
