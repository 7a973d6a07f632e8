"""The custom resource that makes a stack wait until an image or an object exists."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aws_cdk import CustomResource, Duration, Stack
from aws_cdk import aws_ecr as ecr
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_s3 as s3
from constructs import Construct

from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.functions import python_function
from sagetext.infra.grants import allow
from sagetext.lifecycle.names import Names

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


@dataclass(frozen=True)
class ObjectResult:
    # The job's alone, with no versions: it is emptied when the job is deleted.
    bucket: s3.IBucket
    key: str
    keep: int = 5


class ArtifactResource(Construct):
    """A build and a copy share their logical ids, so a stack can change from one to the other."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        name: str,
        purpose: str,
        log_retention: logs.RetentionDays,
        memory_size: int = 256,
    ) -> None:
        super().__init__(scope, id)
        self._used_by = Names(name).endpoint_stack
        self._function = python_function(
            self,
            "Function",
            handler="job.py",
            description=f"Waits for the {purpose} of {name}.",
            log_group_name=f"{Names(name).log_group_prefix}{purpose}-job",
            log_retention=log_retention,
            timeout=Duration.minutes(15),
            memory_size=memory_size,
        )

    def _wait_for(self, result: ImageResult | ObjectResult, how: Mapping[str, Any]) -> None:
        """Call it last: the resource waits for every grant that has been made."""
        function = self._function
        if isinstance(result, ImageResult):
            actions = ["ecr:DescribeImages", "ecr:BatchDeleteImage"]
            allow(function, actions, result.repository.repository_arn)
            wanted = {"Repository": result.repository.repository_name, "Name": result.tag}
        else:
            objects = result.bucket.arn_for_objects("*")
            allow(function, ["s3:ListBucket"], result.bucket.bucket_arn)
            allow(function, ["s3:DeleteObject"], objects)
            acknowledge_wildcard(self, objects, "The bucket holds only this job's results.")
            wanted = {"Bucket": result.bucket.bucket_name, "Name": result.key}
        user = Stack.of(self).format_arn(
            service="cloudformation", resource="stack", resource_name=f"{self._used_by}/*"
        )
        allow(function, ["cloudformation:DescribeStacks", "cloudformation:GetTemplate"], user)
        acknowledge_wildcard(self, user, "One named stack's ARN ends in a random id.")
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
