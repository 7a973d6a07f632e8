"""What the `sagetext` commands ask of AWS, as the permissions of a pipeline's roles."""

from collections.abc import Iterator
from dataclasses import dataclass

from aws_cdk import Aws

from sagetext.lifecycle.access_names import proxy_function_patterns
from sagetext.lifecycle.batch_names import batch_pattern
from sagetext.lifecycle.capture_names import bucket_pattern
from sagetext.lifecycle.names import Names, upload_prefix
from sagetext.lifecycle.records import Record
from sagetext.models.sources.address import S3Source

_CDK_ROLES = ("deploy", "file-publishing", "image-publishing", "lookup")


@dataclass(frozen=True, kw_only=True)
class PipelineTarget:
    """One deployment that a pipeline may deploy."""

    environment: str
    """The GitHub environment whose jobs may do so."""
    name: str
    """The deployment's name."""
    region: str = Aws.REGION
    """By default, the stack's."""
    model: S3Source | None = None
    """Where the model is in S3, so that its version can be read. By default, it is not."""
    further_models: tuple[S3Source, ...] = ()
    """The same, for the deployment's other models, and for each adapter's base."""
    kms_key: str | None = None
    """The ARN of the key that encrypts its logs, so that they can be read. By default, none."""
    hosted_zone: str | None = None
    """The id of the zone in which the deployment made its own certificate. By default, none."""

    def arn(self, service: str, resource: str) -> str:
        return f"arn:{Aws.PARTITION}:{service}:{self.region}:{Aws.ACCOUNT_ID}:{resource}"


@dataclass(frozen=True)
class Access:
    actions: list[str]
    resources: list[str]
    # Why a resource has a wildcard.
    reason: str = ""


def _anywhere(*actions: str) -> Access:
    return Access(list(actions), ["*"], "These calls only read, and name no resource of ours.")


def read_access(target: PipelineTarget, qualifier: str) -> Iterator[Access]:
    """For `sagetext check` and `cdk diff`. It shows no key, no log and no weights."""
    names = Names(target.name)
    further = names.of("*")
    named = (*names.stacks, *further.own_stacks, names.ci_stack)
    stacks = [target.arn("cloudformation", f"stack/{name}/*") for name in named]
    yield Access(
        [
            "cloudformation:DescribeStacks",
            "cloudformation:DescribeStackEvents",
            "cloudformation:GetTemplate",
        ],
        stacks,
        "One named stack's ARN ends in a random id.",
    )
    yield Access(
        ["ssm:GetParameter"], [target.arn("ssm", f"parameter/cdk-bootstrap/{qualifier}/version")]
    )
    yield Access(
        ["ecr:DescribeImages", "ecr:DescribeRepositories"],
        [target.arn("ecr", f"repository/{each.repository}") for each in (names, further)],
        "The repositories of one deployment's models.",
    )
    yield Access(
        ["ssm:GetParameter"],
        [target.arn("ssm", f"parameter{Record.VERSIONS.parameter(m)}") for m in (names, further)],
        "The versions of one deployment's models.",
    )
    yield Access(
        ["sagemaker:DescribeEndpoint", "sagemaker:DescribeEndpointConfig"],
        [target.arn("sagemaker", kind) for kind in ("endpoint/*", "endpoint-config/*")],
        "Every endpoint in the region counts against the same quota.",
    )
    yield Access(
        ["sagemaker:DescribeInferenceComponent"],
        [target.arn("sagemaker", f"inference-component/{m.component}") for m in (names, further)],
        "The components of one deployment's models.",
    )
    yield Access(
        ["route53:GetHostedZone", "route53:ListResourceRecordSets"],
        [f"arn:{Aws.PARTITION}:route53:::hostedzone/*"],
        "A pull request's settings may name any zone.",
    )
    yield Access(
        ["acm:DescribeCertificate"],
        [target.arn("acm", "certificate/*")],
        "A pull request's settings may name any certificate.",
    )
    yield _anywhere(
        "application-autoscaling:DescribeScalableTargets",
        "cloudformation:DescribeType",
        "cloudformation:ListStacks",
        "lambda:GetAccountSettings",
        "pricing:GetProducts",
        "sagemaker:ListEndpoints",
        "servicequotas:GetServiceQuota",
        "servicequotas:ListAWSDefaultServiceQuotas",
        "servicequotas:ListServiceQuotas",
    )


def deploy_access(target: PipelineTarget, qualifier: str) -> Iterator[Access]:
    """For `sagetext deploy`, `rollback`, `status`, `logs`, `usage`, `captures`, `teardown`."""
    yield from read_access(target, qualifier)
    names, place = Names(target.name), f"{Aws.ACCOUNT_ID}-{target.region}"
    further = names.of("*")
    roles = f"arn:{Aws.PARTITION}:iam::{Aws.ACCOUNT_ID}:role/cdk-{qualifier}"
    yield Access(["sts:AssumeRole"], [f"{roles}-{role}-role-{place}" for role in _CDK_ROLES])
    yield Access(
        [
            "cloudformation:CancelUpdateStack",
            "cloudformation:DeleteStack",
            "cloudformation:DescribeStackResources",
        ],
        [
            target.arn("cloudformation", f"stack/{name}/*")
            for name in (*names.stacks, *further.own_stacks)
        ],
        "One named stack's ARN ends in a random id.",
    )
    yield Access(
        ["ssm:GetParameter", "ssm:PutParameter", "ssm:DeleteParameters"],
        [target.arn("ssm", f"parameter{names.parameter_prefix}*")],
        "The records of one deployment.",
    )
    records = target.arn("ssm", f"parameter{names.parameter_prefix}").rstrip("/")
    yield Access(
        ["ssm:GetParametersByPath"], [records, f"{records}/*"], "The records of one deployment."
    )
    yield _anywhere("cloudwatch:GetMetricData", "logs:DescribeLogGroups")
    hosted = [g for m in (names, further) for g in (m.endpoint_log_group, m.component_log_group)]
    groups = [f"{names.log_group_prefix}*", *(f"{group}:*" for group in hosted)]
    yield Access(
        [
            "logs:DescribeLogStreams",
            "logs:GetLogEvents",
            "logs:FilterLogEvents",
            "logs:DeleteLogGroup",
        ],
        [target.arn("logs", f"log-group:{group}") for group in groups],
        "The log groups of one deployment, and their streams.",
    )
    yield Access(
        ["dynamodb:GetItem"],
        [target.arn("dynamodb", f"table/{names.api_stack}-*")],
        "CloudFormation names the table of a deployment's budgets, after this role is made.",
    )
    yield from _calling_access(target)
    yield from _batch_access(target)
    yield from _capture_access(target)
    yield from _validation_record_access(target)
    yield from _file_access(target, f"cdk-{qualifier}-assets-{place}")


def _calling_access(target: PipelineTarget) -> Iterator[Access]:
    reason = "API Gateway chooses the ids of the API and its keys, after this role is made."
    gateway = f"arn:{Aws.PARTITION}:apigateway:{target.region}::"
    keys, plans, domains = (f"{gateway}/{n}" for n in ("apikeys/*", "usageplans", "domainnames/*"))
    yield Access(["apigateway:GET"], [keys, plans, f"{plans}/*/usage"], reason)
    yield Access(["apigateway:GET"], [domains], "The settings may come to name any domain.")
    yield Access(["execute-api:Invoke"], [target.arn("execute-api", "*")], reason)
    yield Access(
        ["lambda:InvokeFunction"],
        [target.arn("lambda", f"function:{each}") for each in proxy_function_patterns(target.name)],
        "CloudFormation names the proxy, which a deploy calls where the URL would refuse it.",
    )
    yield Access(
        ["sagemaker:InvokeEndpoint", "sagemaker:InvokeEndpointWithResponseStream"],
        [target.arn("sagemaker", kind) for kind in ("endpoint/*", "inference-component/*")],
        "The gate evaluates a model before the API calls it, and the settings may name any.",
    )


def _batch_access(target: PipelineTarget) -> Iterator[Access]:
    """For a teardown, which stops the batch jobs and empties their bucket. It starts none."""
    jobs = batch_pattern(target.name)
    bucket = f"arn:{Aws.PARTITION}:s3:::{jobs}"
    yield _anywhere("sagemaker:ListModels", "sagemaker:ListTransformJobs")
    yield Access(
        ["sagemaker:DescribeTransformJob", "sagemaker:StopTransformJob"],
        [target.arn("sagemaker", f"transform-job/{jobs}")],
    )
    yield Access(["sagemaker:DeleteModel"], [target.arn("sagemaker", f"model/{jobs}")])
    yield Access(["s3:ListBucket"], [bucket])
    yield Access(["s3:DeleteObject"], [f"{bucket}/*"], "The files of one deployment's batch jobs.")


def _capture_access(target: PipelineTarget) -> Iterator[Access]:
    """For `sagetext captures`, and for a teardown, which says what remains."""
    buckets = f"arn:{Aws.PARTITION}:s3:::{bucket_pattern(target.name)}"
    reason = "CloudFormation names the bucket of a deployment's captures, after this role is made."
    yield _anywhere("s3:ListAllMyBuckets")
    yield Access(["s3:GetBucketTagging", "s3:ListBucket", "s3:DeleteBucket"], [buckets], reason)
    yield Access(["s3:GetObject", "s3:DeleteObject"], [f"{buckets}/*"], reason)


def _validation_record_access(target: PipelineTarget) -> Iterator[Access]:
    """For a teardown, which deletes the record that validated the certificate if none needs it."""
    if target.hosted_zone is None:
        return
    yield _anywhere("acm:ListCertificates", "ec2:DescribeRegions")
    yield Access(
        ["route53:ChangeResourceRecordSets"],
        [f"arn:{Aws.PARTITION}:route53:::hostedzone/{target.hosted_zone}"],
    )


def _file_access(target: PipelineTarget, assets_bucket: str) -> Iterator[Access]:
    s3 = f"arn:{Aws.PARTITION}:s3:::"
    yield Access(["s3:ListBucketVersions"], [f"{s3}{assets_bucket}"])
    yield Access(
        ["s3:GetObject", "s3:DeleteObject", "s3:DeleteObjectVersion"],
        [f"{s3}{assets_bucket}/{upload_prefix(target.name)}*"],
        "The uploads of one deployment.",
    )
    for model in filter(None, (target.model, *target.further_models)):
        for actions, resource in model.read_access:
            yield Access(actions, [f"{s3}{resource}"], "The model's files.")
