"""What CloudFormation would do to get from one set of templates to another, by AWS's schemas."""

import gzip
import json
import re
from pathlib import Path

from tests.fixtures.synthesis import Template

# They hold the URL, a key, or what the live endpoint runs.
_PRECIOUS = {
    "AWS::ApiGateway::ApiKey",
    "AWS::ApiGateway::RestApi",
    "AWS::ApiGateway::Stage",
    "AWS::ECR::Repository",
    "AWS::S3::Bucket",
    "AWS::SageMaker::Endpoint",
}
# The properties that make a resource unique. A new one is created before the old one is deleted.
_IDENTITY = {
    "AWS::ApiGateway::GatewayResponse": ("RestApiId", "ResponseType"),
    "AWS::ApiGateway::Method": ("ResourceId", "HttpMethod"),
    "AWS::ApiGateway::Resource": ("ParentId", "PathPart"),
    "AWS::ApiGateway::Stage": ("RestApiId", "StageName"),
    "AWS::ApiGateway::UsagePlanKey": ("KeyId",),
    "AWS::CloudWatch::Alarm": ("AlarmName",),
    "AWS::CloudWatch::Dashboard": ("DashboardName",),
    "AWS::ECR::Repository": ("RepositoryName",),
    "AWS::Logs::LogGroup": ("LogGroupName",),
    "AWS::S3::Bucket": ("BucketName",),
    "AWS::SageMaker::Endpoint": ("EndpointName",),
    "AWS::SNS::Topic": ("TopicName",),
}


def released_templates(hashes=None):
    """What version 0.1.0 made of the starter settings with `model = "./model"`, by stack.

    Each asset's hash is a word in capitals, such as FUNCTIONS_HASH, which `hashes` can replace.
    """
    text = gzip.decompress(Path(__file__).with_name("released.json.gz").read_bytes()).decode()
    for word, value in (hashes or {}).items():
        text = text.replace(word, value)
    return {name: Template(template) for name, template in json.loads(text).items()}


def update_faults(before, after):
    """`before` and `after` are templates by stack. The CDK leaves a stack that `after` lacks."""
    return sorted(
        fault
        for stack in before.keys() & after.keys()
        for fault in _faults(before[stack]["Resources"], after[stack]["Resources"])
    )


def _faults(old, new):
    replaced = _replaced(old, new)
    going = (old.keys() - new.keys()) | replaced
    coming = (new.keys() - old.keys()) | replaced
    for name in going:
        kind = old[name]["Type"].rpartition(":")[2]
        # The bucket of batch jobs goes with the sagetext backend, and no endpoint reads it.
        if old[name]["Type"] in _PRECIOUS and not name.startswith("BatchBucket"):
            yield f"{kind} is {'replaced' if name in replaced else 'deleted'}"
        identity = _identity(old[name])
        twins = (other for other in coming if _identity(new[other]) == identity)
        if identity and not _mentions(identity, replaced) and any(twins):
            yield f"{kind} would exist twice"
    for name in (old.keys() & new.keys()) - replaced:
        if old[name]["Type"] == "AWS::SageMaker::Endpoint":
            changed = _changed(old[name], new[name], replaced) - {"Tags"}
            if changed and "EndpointConfigName" not in changed:
                yield "Endpoint is updated with the config that it has"
        if old[name]["Type"] == "AWS::IAM::Policy" and _start_grants(old[name]) - _start_grants(
            new[name]
        ):
            yield "Policy stops letting the live endpoint start an instance"


def _replaced(old, new):
    """A replacement changes every reference to that resource, so it spreads."""
    replaced = set()
    while more := {
        name
        for name in (old.keys() & new.keys()) - replaced
        if _changed(old[name], new[name], replaced) & _create_only(old[name]["Type"])
    }:
        replaced |= more
    return replaced


def _changed(old, new, replaced):
    was, now = old.get("Properties", {}), new.get("Properties", {})
    return {
        key
        for key in was.keys() | now.keys()
        if was.get(key) != now.get(key) or _mentions(now.get(key), replaced)
    }


def _mentions(value, names):
    return not names.isdisjoint(re.findall(r'"(\w+)"', json.dumps(value)))


def _create_only(kind):
    from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

    if kind.startswith("Custom::"):
        return {"ServiceToken"}
    schema = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", kind).schema
    paths = (path.split("/") for path in schema.get("createOnlyProperties", []))
    return {path[2] for path in paths if len(path) == 3}


def _identity(resource):
    values = [resource.get("Properties", {}).get(k) for k in _IDENTITY.get(resource["Type"], ())]
    return [resource["Type"], *values] if values and all(values) else None


def _start_grants(policy):
    """What the endpoint's role may pull or download."""
    if not any(role["Ref"].startswith("EndpointRole") for role in policy["Properties"]["Roles"]):
        return set()
    return {
        json.dumps(statement["Resource"])
        for statement in policy["Properties"]["PolicyDocument"]["Statement"]
        if re.search("ecr:BatchGetImage|s3:GetObject", str(statement["Action"]))
    }
