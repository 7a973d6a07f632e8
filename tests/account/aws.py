"""An account in moto, with scripted replies for what moto lacks and for AWS's failures."""

import json
import os
from dataclasses import dataclass
from functools import cache

import boto3
import botocore
from botocore.awsrequest import AWSResponse
from botocore.validate import ParamValidator

from sagetext.lifecycle.names import DEPLOYMENT_TAG, Names
from tests.infra.policies import Call

ACCOUNT = "123456789012"
NAME = "demo-gpt2"
MODEL = "acme/writer@" + "a" * 40
BUCKET = f"cdk-hnb659fds-assets-{ACCOUNT}-us-east-1"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/hosting"
_Session = boto3.Session
_current = None


@dataclass(frozen=True)
class Refusal:
    code: str
    message: str = "No."


DENIED = Refusal("AccessDeniedException")
THROTTLED = Refusal("ThrottlingException", "Rate exceeded")


def _hooked_session(**options):
    session = _Session(**options)
    session.events.register("before-parameter-build", lambda **event: _current.note(**event))
    session.events.register("before-call", lambda **event: _current.answer(**event))
    session.client = cache(session.client)
    return session


@cache
def _shared_session(url, key, **options):
    """Making the clients for each command would take most of the tests' time."""
    return _hooked_session(**options)


@cache
def _client(service, region, url):
    return _Session().client(service, region_name=region, endpoint_url=url)


def _check_shape(value, shape):
    """As an assertion, which the commands cannot mistake for a failure of AWS's."""
    if shape:
        report = ParamValidator().validate(value, shape)
        assert not report.has_errors(), report.generate_report()


def pages(items, key, token="NextToken"):
    """A script that lists `items` one to a page, after an empty page, as AWS may."""

    def page(call):
        index = int(call.parameters.get(token, 0))
        more = {token: str(index + 1)} if index < len(items) else {}
        return {key: items[index - 1 : index] if index else [], **more}

    return page


class Account:
    """Its own calls, which set the scene, are neither scripted nor recorded."""

    def __init__(self, url):
        global _current
        _current = self
        self.url = url
        self.calls = []
        self.quotas = {
            "ml.t2.medium for endpoint usage": 2,
            "ml.m5.large for endpoint usage": 0,
            "Number of instances across active endpoints": 4,
            "Maximum number of instances per endpoint": 4,
            "Maximum number of serverless endpoints": 5,
            "Maximum total concurrency that can be allocated across all serverless endpoints": 10,
            "Concurrently running builds for Linux/Small environment": 1,
        }
        self.default_quotas = {}
        self.prices = {}
        self.scripts = {
            "GetServiceQuota": Refusal("NoSuchResourceException"),
            "ListServiceQuotas": lambda call: _quota_pages(self.quotas)(call),
            "ListAWSDefaultServiceQuotas": lambda call: _quota_pages(self.default_quotas)(call),
            "GetProducts": self._products,
            "DescribeRegions": {"Regions": [{"RegionName": "us-east-1"}]},
            "DescribeType": lambda call: {"TypeName": call.parameters["TypeName"]},
            "GetAccountSettings": {"AccountLimit": {"ConcurrentExecutions": 1000}},
            "ListApps": {"Apps": []},
        }

    def client(self, service, region="us-east-1"):
        return _client(service, region, self.url)

    def session(self, **options):
        """In place of `boto3.Session`. A script is a reply, a Refusal, or a function of the Call
        that gives either, or None to ask moto. botocore's models check both request and reply."""
        if options.get("profile_name"):
            return _hooked_session(**options)
        return _shared_session(self.url, os.environ.get("AWS_ACCESS_KEY_ID"), **options)

    def called(self, operation):
        return [call.parameters for call in self.calls if call.operation == operation]

    def note(self, params, model, context, **_):
        _check_shape(params, model.input_shape)
        service = model.service_model.service_name
        context["call"] = Call(service, model.name, context["client_region"], dict(params))
        self.calls.append(context["call"])

    def answer(self, model, context, **_):
        script = self.scripts.get(model.name)
        reply = script(context["call"]) if callable(script) else script
        if reply is None:
            return None
        if isinstance(reply, Refusal):
            status = int(reply.code) if reply.code.isdecimal() else 400
            error = {"Code": reply.code, "Message": reply.message}
            body = {"Error": error, "ResponseMetadata": {"HTTPStatusCode": status}}
            return AWSResponse(None, status, {}, None), body
        # moto's own replies leave out fields that the models require.
        if "ResponseMetadata" not in reply:
            _check_shape(reply, model.output_shape)
        return AWSResponse(None, 200, {}, None), reply

    def _products(self, call):
        wanted = {each["Field"]: each["Value"] for each in call.parameters["Filters"]}
        price = self.prices.get(wanted["instanceName"])
        offers = [
            {"terms": {"OnDemand": {"A": {"priceDimensions": {"B": {"pricePerUnit": {"USD": p}}}}}}}
            for p in (("0.0000000000", str(price)) if price else ())
        ]
        return pages([json.dumps(offer) for offer in offers], "PriceList")(call)

    def bootstrap(self, version=30, qualifier="hnb659fds"):
        self.client("ssm").put_parameter(
            Name=f"/cdk-bootstrap/{qualifier}/version", Value=str(version), Type="String"
        )

    def stack(self, name, *, owner=NAME, outputs=None, resources=None, region="us-east-1", **more):
        template = {
            "Resources": resources or {},
            "Outputs": {key: {"Value": value} for key, value in (outputs or {}).items()},
        }
        self.client("cloudformation", region).create_stack(
            StackName=name,
            TemplateBody=json.dumps(template),
            Tags=[{"Key": DEPLOYMENT_TAG, "Value": owner}] if owner else [],
            **more,
        )

    def stacks(self):
        found = self.client("cloudformation").describe_stacks()["Stacks"]
        return sorted(s["StackName"] for s in found if s["StackStatus"] != "DELETE_COMPLETE")

    def amend(self, operation, change):
        """`change(reply, call)` edits moto's reply, for a state that moto never reaches."""

        def amended(call):
            client = self.client(call.service, call.region)
            try:
                reply = getattr(client, botocore.xform_name(operation))(**call.parameters)
            except client.exceptions.ClientError:
                return None
            change(reply, call)
            return reply

        self.scripts[operation] = amended

    def stack_states(self, **states):
        """`Endpoint="DELETE_FAILED"`, for as long as the dictionary that it returns says so."""

        def change(reply, call):
            for stack in reply["Stacks"]:
                state = states.get(stack["StackName"].rpartition("-")[2])
                if state and stack["StackStatus"] != "DELETE_COMPLETE":
                    stack["StackStatus"] = state

        self.amend("DescribeStacks", change)
        return states

    def endpoint(self, name, kind="ml.t2.medium", count=1, region="us-east-1"):
        sagemaker = self.client("sagemaker", region)
        sagemaker.create_model(ModelName=name, ExecutionRoleArn=ROLE)
        hosting = (
            {"ServerlessConfig": {"MemorySizeInMB": 2048, "MaxConcurrency": count}}
            if kind == "serverless"
            else {"InstanceType": kind, "InitialInstanceCount": count}
        )
        variant = {"VariantName": "primary", "ModelName": name, "InitialVariantWeight": 1}
        sagemaker.create_endpoint_config(
            EndpointConfigName=name, ProductionVariants=[variant | hosting]
        )
        sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)

    def autoscale(self, least, most):
        self.client("application-autoscaling").register_scalable_target(
            ServiceNamespace="sagemaker",
            ResourceId=f"endpoint/{NAME}-endpoint/variant/primary",
            ScalableDimension="sagemaker:variant:DesiredInstanceCount",
            MinCapacity=least,
            MaxCapacity=most,
        )

    def deployment(
        self,
        name=NAME,
        *,
        kind="ml.t2.medium",
        count=1,
        expires="1d",
        idle="never",
        url="https://api.invalid/stage",
        region="us-east-1",
        **more,
    ):
        """The four stacks, with the outputs that commands read. Returns the API key."""
        names, common = Names(name), {"owner": name, "region": region, **more}
        lifetimes = {"ExpiresAfter": expires, "IdleAfter": idle}
        self.stack(names.teardown_stack, outputs=lifetimes, **common)
        self.stack(names.image_stack, **common)
        self.stack(names.endpoint_stack, outputs={"Model": MODEL, "InstanceType": kind}, **common)
        self.endpoint(names.endpoint, kind, count, region)
        gateway = self.client("apigateway", region)
        key = gateway.create_api_key(description=f"{name}-default", enabled=True)
        curl = f'curl {url}/gettext -H "x-api-key: $(aws apigateway get-api-key)"'
        outputs = {"Url": url, "Resource": "gettext", "Auth": "key", "KeyIdDefault": key["id"]}
        self.stack(names.api_stack, outputs=outputs | {"Curl": curl}, **common)
        return key["value"]

    def log(self, group, stream, *messages):
        logs = self.client("logs")
        if not logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"]:
            logs.create_log_group(logGroupName=group)
        logs.create_log_stream(logGroupName=group, logStreamName=stream)
        (made,) = logs.describe_log_streams(logGroupName=group, logStreamNamePrefix=stream)[
            "logStreams"
        ]
        events = [{"timestamp": made["creationTime"], "message": text} for text in messages]
        logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)

    def upload(self, *keys, bucket=BUCKET):
        s3 = self.client("s3")
        s3.create_bucket(Bucket=bucket)
        s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        return [s3.put_object(Bucket=bucket, Key=k, Body=b"weights")["VersionId"] for k in keys]


def _quota_pages(quotas):
    listed = [
        {"QuotaName": name, "QuotaCode": f"L-{index:08}", "Value": float(value)}
        for index, (name, value) in enumerate(quotas.items())
    ]
    return pages(listed, "Quotas")
