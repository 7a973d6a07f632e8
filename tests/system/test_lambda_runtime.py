"""The deployed zip, on Lambda's version of Python and AWS's own runtime emulator and client.

Each function is run warm many times, and held to the memory that its template gives it. With `-s`,
the figures are printed.
"""

import contextlib
import json
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import boto3
import httpx
import psutil
import pytest

from sagetext.contract.sse import DONE, decode_events, encode_event
from sagetext.infra.functions import RUNTIME
from sagetext.infra.zips import function_zip
from sagetext.lifecycle.names import DEPLOYMENT_TAG, Names, Output
from sagetext.lifecycle.removal.expiry import describe_stack
from sagetext.local.loopback import loopback_environment
from sagetext.local.runtime import ACCOUNT, LocalRuntime
from tests.emulator.cloud import free_ports
from tests.fixtures.server import wait_for
from tests.fixtures.tools import ROOT, conda_programs, pinned_python
from tests.proxy.test_functions import link_runtime_packages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="AWS builds the emulator for Linux")

NAMES = Names("demo-gpt2")
WARM_RUNS = 40
# Lambda keeps a process for hours, so growth that these few runs would survive must fail too.
MOST_GROWTH_MB = 24
# The stack that has each file of `lambda/` as a function.
STACKS = {
    "authorizer": "Api",
    "job": "Image",
    "log_retention": "Endpoint",
    "proxy": "Api",
    "stream": "Api",
    "sweep": "Teardown",
    "teardown": "Teardown",
}


class Function:
    """A running function. `configuration` has its properties in the template."""

    def __init__(self, configuration, process, url):
        self._configuration = configuration
        self._process = process
        self.client = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def invoke(self, event):
        return self.client.post("/2015-03-31/functions/function/invocations", json=event).json()

    def run_warm(self, work):
        """`work()` makes one call, and checks its result."""
        peaks = []
        for _ in range(WARM_RUNS):
            work()
            peaks.append(self._peak_mb())
        limit, name = self._configuration["MemorySize"], self._configuration["Handler"]
        print(f"{name}: {peaks[0]} MB after one run, {peaks[-1]} after {WARM_RUNS}, of {limit}")
        assert peaks[-1] < limit, peaks
        assert peaks[-1] - peaks[0] < MOST_GROWTH_MB, peaks

    def _peak_mb(self):
        (python,) = psutil.Process(self._process.pid).children() or [self._process]
        status = Path(f"/proc/{python.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) // 1024


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """The emulator's command, and the variables of a runtime that holds only boto3."""
    version = RUNTIME.name.removeprefix("python")
    base = conda_programs("python", f"python={version}", "python-gil") / "python"
    python = pinned_python("lambda", Path(__file__).parent / "servers" / "lambda.txt", base)
    task, packages, programs = map(tmp_path_factory.mktemp, ("task", "runtime", "bin"))
    zipfile.ZipFile(function_zip()).extractall(task)
    link_runtime_packages(packages)
    machine = {"aarch64": "arm64"}.get(platform.machine(), "x86_64")
    (shipped,) = python.parents[1].glob(f"lib/*/*/samcli/local/rapid/aws-lambda-rie-{machine}")
    emulator = Path(shutil.copy(shipped, programs))
    emulator.chmod(0o755)
    return emulator, {
        "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
        "PYTHONPATH": str(packages),
        "LAMBDA_RUNTIME_DIR": str(packages),
        "LAMBDA_TASK_ROOT": str(task),
    }


@pytest.fixture
def deploy(runtime, synthesize):
    """`deploy(name, aws_url)` starts that file of `lambda/` as its template configures it."""
    emulator, base = runtime

    def start(name, aws_url):
        template = synthesize(auth="bearer", streaming=True)[STACKS[name]]
        functions = {
            each["Handler"].split(".")[0]: each for each in template.all("Lambda::Function")
        }
        function, (port, api_port) = functions[name], free_ports(2)
        assert function["Runtime"] == RUNTIME.name
        variables = loopback_environment(base, aws_url) | {"AWS_LWA_PORT": str(port)}
        variables |= function.get("Environment", {}).get("Variables", {})
        command = [emulator, "--runtime-interface-emulator-address", f"127.0.0.1:{port}"]
        command += ["--runtime-api-address", f"127.0.0.1:{api_port}"]
        command += ["python3", "-m", "awslambdaric", function["Handler"]]
        if function["Handler"].endswith(".sh"):
            # Lambda Web Adapter runs the script, and calls the server that it starts.
            command = ["sh", function["Handler"]]
        process = subprocess.Popen(
            command, cwd=base["LAMBDA_TASK_ROOT"], env=variables, start_new_session=True
        )
        started.callback(process.wait)
        started.callback(process.send_signal, signal.SIGTERM)

        def listening():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(listening, "the function")
        running = Function(function, process, f"http://127.0.0.1:{port}")
        started.callback(running.client.close)
        return running

    with contextlib.ExitStack() as started:
        yield start


@pytest.fixture
def aws(moto_url):
    """`aws(service)` is a client of an empty account."""
    from moto.core.base_backend import BackendDict

    BackendDict.reset()
    return lambda service: boto3.client(service, endpoint_url=moto_url)


@pytest.fixture
def ask(scripted_container):
    """Sends a custom resource CloudFormation's request, which it must report as done."""

    def request(function, kind, properties, stack_id="stack"):
        ids = {"StackId": stack_id, "RequestId": "request", "LogicalResourceId": "Resource"}
        event = ids | {"RequestType": kind, "ResponseURL": f"{scripted_container.url}/answer"}
        assert function.invoke(event | {"ResourceProperties": properties}) is None
        answer = json.loads(scripted_container.requests.pop().body)
        assert answer["Status"] == "SUCCESS", answer

    return request


def create_stack(cloudformation, name, **outputs):
    template = {"Resources": {}, "Outputs": {key: {"Value": v} for key, v in outputs.items()}}
    tags = [{"Key": DEPLOYMENT_TAG, "Value": NAMES.deployment}]
    return cloudformation.create_stack(StackName=name, TemplateBody=json.dumps(template), Tags=tags)


def test_every_function_is_tested_here():
    assert {path.stem for path in (ROOT / "lambda").glob("*.py")} == STACKS.keys()


def test_the_proxy_relays_requests_and_serves_its_pages(deploy, scripted_container):
    def work():
        event = {"resource": "/{proxy+}", "pathParameters": {"proxy": "gettext"}}
        result = proxy.invoke(event | {"httpMethod": "POST", "body": '{"input": "é"}'})
        assert result["statusCode"] == 200, result
        assert json.loads(result["body"]) == {"received": {"input": "é"}}
        schema = proxy.invoke({"httpMethod": "GET", "resource": "/openapi.json"})
        assert "/gettext" in json.loads(schema["body"])["paths"]

    with LocalRuntime(scripted_container.url, NAMES.endpoint) as sagemaker:
        proxy = deploy("proxy", sagemaker.url)
        proxy.run_warm(work)


def test_the_streaming_function_relays_streams(deploy, scripted_container):
    events = [*({"text": f"word {number}"} for number in range(50)), DONE]
    scripted_container.stream(lambda: (encode_event(event) for event in events))

    def work():
        headers = {"x-amzn-request-context": json.dumps({"requestId": "id", "stage": "stage"})}
        reply = stream.client.post("/gettext", json={"stream": True}, headers=headers)
        assert list(decode_events([reply.content])) == events

    with LocalRuntime(scripted_container.url, NAMES.endpoint) as sagemaker:
        stream = deploy("stream", sagemaker.url)
        stream.run_warm(work)


def test_the_authorizer_fails_with_the_one_message_that_means_401(deploy, moto_url):
    def work():
        event = {"methodArn": "method", "headers": {"Authorization": "Bearer key"}}
        assert authorizer.invoke(event)["usageIdentifierKey"] == "key"
        assert authorizer.invoke(event | {"headers": None})["errorMessage"] == "Unauthorized"

    authorizer = deploy("authorizer", moto_url)
    authorizer.run_warm(work)


def test_the_retention_of_logs_is_set(deploy, ask, aws, moto_url):
    group, retention = NAMES.endpoint_log_group, deploy("log_retention", moto_url)
    retention.run_warm(lambda: ask(retention, "Create", {"LogGroupNames": [group], "Days": "3"}))
    (made,) = aws("logs").describe_log_groups(logGroupNamePrefix=group)["logGroups"]
    assert made["retentionInDays"] == 3


def test_the_job_finds_its_result_and_discards_it(deploy, ask, aws, moto_url):
    s3, job = aws("s3"), deploy("job", moto_url)
    s3.create_bucket(Bucket="results")
    s3.put_object(Bucket="results", Key="model.tar.gz")
    wanted = {"Bucket": "results", "Name": "model.tar.gz", "Keep": "5", "UsedBy": "stack"}
    job.run_warm(lambda: ask(job, "Update", wanted))
    ask(job, "Delete", wanted)
    assert s3.list_objects_v2(Bucket="results")["KeyCount"] == 0


def test_the_sweep_deletes_a_dropped_model(deploy, ask, aws, moto_url):
    from moto.cloudformation.models import cloudformation_backends

    cloudformation, sweep = aws("cloudformation"), deploy("sweep", moto_url)
    own = create_stack(cloudformation, NAMES.teardown_stack)["StackId"]
    cloudformation_backends[ACCOUNT]["us-east-1"].get_stack(own).status = "DELETE_IN_PROGRESS"
    properties = {"Name": NAMES.name, "MainStacks": [NAMES.api_stack], "Models": []}
    dropped = create_stack(cloudformation, NAMES.of("v2").endpoint_stack)["StackId"]
    sweep.run_warm(lambda: ask(sweep, "Delete", properties, own))
    assert describe_stack(cloudformation, dropped) is None


def test_the_teardown_function_looks_at_each_model(deploy, aws, moto_url):
    cloudformation = aws("cloudformation")
    models = [NAMES, NAMES.of("v2"), NAMES.of("v3")]
    routing = {model.model: [0, "sagetext"] for model in models}
    create_stack(cloudformation, NAMES.api_stack, **{Output.MODELS.value: json.dumps(routing)})
    for model in models:
        create_stack(cloudformation, model.endpoint_stack)

    def work():
        assert teardown.invoke({}) == "not_due"

    teardown = deploy("teardown", moto_url)
    teardown.run_warm(work)
