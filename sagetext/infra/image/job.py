"""The custom resource that makes a stack wait until an image or an object exists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aws_cdk import CustomResource, Duration
from aws_cdk import aws_ecr as ecr
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct

from sagetext.contract.attributes import MAIN_MODEL
from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.functions import python_function
from sagetext.infra.grants import allow, allow_on_stacks, own_arn
from sagetext.infra.logs import Logs
from sagetext.lifecycle.records import Record
from sagetext.lifecycle.versions import Origin

PULL_ACTIONS = ["ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
PUSH_ACTIONS = [
    "ecr:BatchCheckLayerAvailability",
    "ecr:InitiateLayerUpload",
    "ecr:UploadLayerPart",
    "ecr:CompleteLayerUpload",
    "ecr:PutImage",
]


@dataclass(frozen=True)
class ImageResult:
    repository: ecr.IRepository
    tag: str
    # How many of the newest images stay.
    keep: int
    # What `sagetext history` says of it.
    origin: Origin | None = None
    # For an image with guests: the tags that the image under them may have.
    host_tags: Sequence[str] = ()


@dataclass(frozen=True)
class ObjectResult:
    # The job's alone, with no versions: it is emptied when the job is deleted.
    bucket: s3.IBucket
    key: str
    keep: int = 5
    origin: Origin | None = None


class ArtifactResource(Construct):
    """A build and a copy share their logical ids, so a stack can change from one to the other."""

    def __init__(self, scope: Construct, id: str, *, logs: Logs, purpose: str) -> None:
        super().__init__(scope, id)
        self._names = logs.names
        self._used_by = self._names.endpoint_stack
        self._function = python_function(
            self,
            "Function",
            handler="job.py",
            description=f"Waits for the {purpose} of {logs.names.name}.",
            logs=logs,
            purpose=f"{purpose}-job",
            timeout=Duration.minutes(15),
            # It may copy an image, and Lambda gives network speed in proportion to memory.
            memory_size=1024,
        )

    def _wait_for(self, result: ImageResult | ObjectResult, how: Mapping[str, Any]) -> None:
        """Call it last: the resource waits for every grant that has been made."""
        function = self._function
        if isinstance(result, ImageResult):
            actions = ["ecr:DescribeImages", "ecr:BatchDeleteImage"]
            allow(function, actions, result.repository.repository_arn)
            wanted: dict[str, Any] = {
                "Repository": result.repository.repository_name,
                "Name": result.tag,
            }
            if result.host_tags:
                wanted["HostTags"] = list(result.host_tags)
        else:
            objects = result.bucket.arn_for_objects("*")
            allow(function, ["s3:ListBucket"], result.bucket.bucket_arn)
            allow(function, ["s3:DeleteObject"], objects)
            acknowledge_wildcard(self, objects, "The bucket holds only this job's results.")
            wanted = {"Bucket": result.bucket.bucket_name, "Name": result.key}
        if result.origin:
            wanted |= {"Model": self._names.name, "Origin": result.origin.recorded()}
            record = own_arn(self, "ssm", f"parameter{Record.VERSIONS.parameter(self._names)}")
            allow(function, ["ssm:GetParameter", "ssm:PutParameter"], record)
        reading = ["cloudformation:DescribeStacks", "cloudformation:GetTemplate"]
        allow_on_stacks(function, reading, self._used_by)
        # The function depends on its default policy, so naming it there would make a cycle.
        hand_over = iam.Policy(self, "HandOver", roles=[function.role] if function.role else [])
        allow(hand_over, ["lambda:InvokeFunction"], function.function_arn)

        others = self.node.children
        resource = CustomResource(
            self,
            "Result",
            resource_type="Custom::SagetextJob",
            service_token=function.function_arn,
            properties={**wanted, "Keep": result.keep, "UsedBy": self._used_by, **how},
        )
        resource.node.add_dependency(*others)

    def _allow_promoting(self, result: ImageResult) -> None:
        """An image that another of the deployment's models has built is copied, not built again."""
        models = (self._names.of(MAIN_MODEL), self._names.of("*"))
        records = own_arn(self, "ssm", f"parameter{models[0].parameter_prefix}").rstrip("/")
        versions = [
            own_arn(self, "ssm", f"parameter{Record.VERSIONS.parameter(m)}") for m in models
        ]
        repositories = [own_arn(self, "ecr", f"repository/{each.repository}") for each in models]
        allow(self._function, ["ssm:GetParametersByPath"], records, f"{records}/*")
        allow(self._function, ["ssm:GetParameter"], *versions)
        allow(self._function, ["ecr:DescribeImages", *PULL_ACTIONS], *repositories)
        allow(self._function, PUSH_ACTIONS, result.repository.repository_arn)
        for arn in (f"{records}/*", versions[1], repositories[1]):
            acknowledge_wildcard(self, arn, "The other models of one deployment.")


class KeptImage(ArtifactResource):
    """Only requires an image or an artifact to exist. It takes a build's place after a rollback."""

    def __init__(
        self, scope: Construct, id: str, *, logs: Logs, result: ImageResult | ObjectResult
    ) -> None:
        purpose = "image" if isinstance(result, ImageResult) else "artifact"
        super().__init__(scope, id, logs=logs, purpose=purpose)
        self._wait_for(result, {})
