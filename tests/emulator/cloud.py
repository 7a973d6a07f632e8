"""A bootstrapped AWS account on loopback that the real CDK CLI can deploy to."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from datetime import datetime
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import jmespath
import yaml
from moto.sagemaker.models import sagemaker_backends

from sagetext.account.deployment import stack_outputs
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.records import Record
from sagetext.local.loopback import loopback_environment
from sagetext.local.runtime import ACCOUNT
from tests.emulator import rpc, warm_synthesis
from tests.emulator.audit import Audit
from tests.emulator.docker_command import DockerCommand
from tests.emulator.services import CodeBuild, SageMaker, ServiceQuotas
from tests.fixtures.server import wait_for
from tests.fixtures.tools import ROOT, pinned_python

_LISTINGS = [
    ("apigateway", "get_api_keys", "items[].id"),
    ("apigateway", "get_rest_apis", "items[].id"),
    ("cloudwatch", "describe_alarms", "MetricAlarms[].AlarmName"),
    ("codebuild", "list_projects", "projects"),
    ("dynamodb", "list_tables", "TableNames"),
    ("ecr", "describe_repositories", "repositories[].repositoryName"),
    ("events", "list_rules", "Rules[].Name"),
    ("iam", "list_roles", "Roles[].RoleName"),
    ("lambda", "list_functions", "Functions[].FunctionName"),
    ("logs", "describe_log_groups", "logGroups[].logGroupName"),
    ("s3", "list_buckets", "Buckets[].Name"),
    ("sagemaker", "list_endpoint_configs", "EndpointConfigs[].EndpointConfigName"),
    ("sagemaker", "list_endpoints", "Endpoints[].EndpointName"),
    ("sagemaker", "list_models", "Models[].ModelName"),
    ("ssm", "describe_parameters", "Parameters[].Name"),
]
_BOOTSTRAP_TEMPLATE = ROOT / "node_modules/aws-cdk/lib/api/bootstrap/bootstrap-template.yaml"
_FIREWALL_LISTINGS = {"list_web_acls": "WebACLs", "list_ip_sets": "IPSets"}


def free_ports(count):
    with contextlib.ExitStack() as bound:
        probes = [bound.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Cloud(contextlib.ExitStack):
    """`engine` is a HostEngine or a PodmanEngine. `environment` points a process here."""

    def __init__(self, folder, engine, moto_url, command_actions):
        super().__init__()
        self.folder = folder
        self.engine = engine
        self._moto_url = moto_url
        self._command_actions = command_actions
        self._boto = boto3.Session()
        self._making_client = threading.Lock()

    def __enter__(self):
        with contextlib.ExitStack() as started:
            started.push(self)
            self._start()
            self._bootstrap()
            started.pop_all()
        return self

    def _start(self):
        self.codebuild = CodeBuild(self)
        sagemaker = self.sagemaker = SageMaker(self)
        self.callback(sagemaker.close)
        self.enter_context(sagemaker.runtime)
        sagemaker_backends[ACCOUNT]["us-east-1"].reset()
        docker = DockerCommand(self.engine, self.client)
        resources = (
            sagemaker.create_resource,
            sagemaker.update_resource,
            sagemaker.delete_resource,
        )
        programs = (docker.docker, warm_synthesis.synthesize)
        hooks = rpc.Server([*programs, self.codebuild.run_build, *resources])
        self.callback(hooks.close)
        docker.install(self.folder / "bin", hooks.url)
        self.warm_python = self.folder / "warm-python"
        warm_synthesis.install(self.warm_python, hooks.url)

        port, control_port = free_ports(2)
        self.url = f"http://127.0.0.1:{port}"
        self._control = f"http://127.0.0.1:{control_port}"
        tools = [self.folder / "bin", Path(sys.executable).parent, ROOT / "node_modules" / ".bin"]
        self.environment = loopback_environment(os.environ, self.url) | {
            "AWS_ENDPOINT_URL_APPLICATION_AUTO_SCALING": self._moto_url,
            "AWS_ENDPOINT_URL_SAGEMAKER": self._moto_url,
            "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": sagemaker.runtime.url,
            "AWS_ENDPOINT_URL_SERVICE_QUOTAS": self.enter_context(ServiceQuotas(sagemaker)).url,
            "AWS_ENDPOINT_URL_S3_FOR_CLOUDFORMATION": f"http://localhost:{port}",
            "CDK_S3_FORCE_PATH_STYLE": "true",
            "CDK_VALIDATION": "false",
            "CDK_DOCKER": str(self.folder / "bin" / "docker"),
            "CDK_HOME": str(self.folder / "cdk"),
            "PATH": os.pathsep.join(map(str, [*tools, *os.get_exec_path()])),
        }
        role_of = cache(lambda key: rpc.call(self._control, "role_of", key))
        self.audit = self.enter_context(Audit(self, self._command_actions, role_of))
        self.environment |= self.audit.environment
        self._start_ministack(GATEWAY_PORT=port, CONTROL_PORT=control_port, TESTS_URL=hooks.url)

    def _start_ministack(self, **variables):
        python = pinned_python("ministack", Path(__file__).with_name("requirements.txt"))
        variables |= {
            "BIND_HOST": "127.0.0.1",
            "MINISTACK_HOST": "localhost",
            "MINISTACK_ACCOUNT_ID": ACCOUNT,
            "SFTP_ENABLED": 0,
            "IOT_MTLS_ENABLED": 0,
            "LAMBDA_EXECUTOR": "local",
            "AUTH": "true",
            "DOCKER_HOST": f"unix://{self.folder}/no-docker.sock",
            "TMPDIR": self.folder,
        }
        log = self.folder / "ministack.log"
        # Not through PYTHONPATH or the working folder, where a function would find our code.
        script = f"import runpy, sys; sys.path.append({str(ROOT)!r}); runpy.run_module("
        script += "'tests.emulator.extended_ministack', run_name='__main__')"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [python, "-c", script],
                cwd=self.folder,
                env=self.environment | {name: str(value) for name, value in variables.items()},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(process.wait)
        # With the functions that it has started.
        self.callback(os.killpg, process.pid, signal.SIGKILL)

        def listening():
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", variables["GATEWAY_PORT"])) == 0

        wait_for(listening, "the emulator")

    def client(self, service, variables=None):
        """With the credentials in `variables`, or else the account's own."""
        variables = self.environment | (variables or {})
        with self._making_client:
            return self._boto.client(
                service,
                endpoint_url=variables.get(f"AWS_ENDPOINT_URL_{service.upper()}", self.url),
                aws_access_key_id=variables["AWS_ACCESS_KEY_ID"],
                aws_secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
                aws_session_token=variables.get("AWS_SESSION_TOKEN"),
            )

    def credentials(self, role_arn):
        return rpc.call(self._control, "credentials", role_arn)

    def run(self, command, app, *, status=0, **variables):
        """The finished process, which must have exited with `status`."""
        done = subprocess.run(
            command,
            cwd=app,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def cdk(self, app, *arguments, **options):
        """The checkout's CLI, in the folder `app`."""
        return self.run(["cdk", *arguments, "--no-notices"], app, **options)

    def _bootstrap(self):
        """With the CLI's own template, but for a bucket policy that refuses plain HTTP."""
        template = yaml.load(_BOOTSTRAP_TEMPLATE.read_bytes(), yaml.CSafeLoader)
        del template["Resources"]["StagingBucketPolicy"]
        cloudformation = self.client("cloudformation")
        cloudformation.create_stack(
            StackName="CDKToolkit",
            TemplateBody=json.dumps(template),
            Capabilities=["CAPABILITY_NAMED_IAM"],
            Parameters=[
                {"ParameterKey": "FileAssetsBucketKmsKeyId", "ParameterValue": "AWS_MANAGED_KEY"}
            ],
        )
        cloudformation.get_waiter("stack_create_complete").wait(
            StackName="CDKToolkit", WaiterConfig={"Delay": 0.1, "MaxAttempts": 1000}
        )

    def stacks(self):
        """Those that exist, by name."""
        stacks = self.client("cloudformation").describe_stacks()["Stacks"]
        return {s["StackName"]: s for s in stacks if s["StackStatus"] != "DELETE_COMPLETE"}

    def outputs(self, stack):
        return stack_outputs(self.stacks()[stack])

    def reach(self, url):
        """The emulator's address for a URL at amazonaws.com."""
        parts = urlsplit(url)
        return f"{self.url}/_aws/execute-api/{parts.hostname.split('.')[0]}{parts.path}"

    def inventory(self):
        """The names of what a deployment could leave behind, by kind."""
        bucket = self.outputs("CDKToolkit")["BucketName"]
        uploads = self.client("s3").list_objects_v2(Bucket=bucket).get("Contents", [])
        found = {"stacks": set(self.stacks()), "uploads": {entry["Key"] for entry in uploads}}
        for service, operation, path in _LISTINGS:
            found[operation] = set(
                jmespath.search(path, getattr(self.client(service), operation)())
            )
        for operation, kind in _FIREWALL_LISTINGS.items():
            listing = getattr(self.client("wafv2"), operation)(Scope="REGIONAL")
            found[operation] = {entry["Name"] for entry in listing[kind]}
        return found

    def pass_time(self, time):
        """Moves the stacks' times and the deployments' records that far into the past."""
        rpc.call(self._control, "age_stacks", time.total_seconds())
        ssm = self.client("ssm")
        for record in ssm.get_parameters_by_path(Path="/sagetext", Recursive=True)["Parameters"]:
            if record["Name"].endswith(Record.VERSIONS):
                continue
            if record["Value"].startswith("{"):
                saved = json.loads(record["Value"])
                value = json.dumps(saved | {"at": _earlier(saved["at"], time)})
            else:
                value = _earlier(record["Value"], time)
            ssm.put_parameter(Name=record["Name"], Value=value, Type="String", Overwrite=True)

    def fire_schedules(self, *names):
        """What the teardown function then finds of each deployment, or of `DEPLOYMENT/MODEL`."""
        before = {name: len(self._findings(name)) for name in names}
        rpc.call(self._control, "fire_schedules")
        return [
            wait_for(lambda name=name: self._findings(name)[before[name] :], "the schedule")[0]
            for name in names
        ]

    def _findings(self, name):
        names = Names(name)
        group = f"{Names(names.deployment).log_group_prefix}teardown"
        events = self.client("logs").filter_log_events(logGroupName=group)["events"]
        lines = [line for event in events for line in event["message"].splitlines()]
        checks = [json.loads(line) for line in lines if "teardown_check" in line]
        return [check["finding"] for check in checks if check["model"] == names.model]


def _earlier(text, time):
    return (datetime.fromisoformat(text) - time).isoformat()
