"""The bucket for captured requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from sagetext.contract.errors import SagetextError
from sagetext.contract.variables import ProxyVariable
from sagetext.infra.acknowledgments import acknowledge
from sagetext.infra.functions import PythonFunction
from sagetext.infra.grants import allow, allow_key_through


@dataclass(frozen=True, kw_only=True)
class Capture:
    """Which requests are kept with their replies, and for how long."""

    percent: float
    retention_days: int = 30
    logical_id: str | None = None
    """The bucket's, from which CloudFormation makes its name. By default, the CDK chooses."""


class CaptureBucket(Construct):
    """Private and encrypted. It stays when it leaves its stack, and its files go on expiring."""

    def __init__(
        self, scope: Construct, id: str, capture: Capture, encryption_key: kms.IKey | None
    ) -> None:
        super().__init__(scope, id)
        if not 0 < capture.percent <= 100 or capture.retention_days < 1:
            raise SagetextError(
                "capture needs a percent above 0 and up to 100, and a retention of a day or more."
            )
        self._percent, self._key = capture.percent, encryption_key
        kinds = s3.BucketEncryption
        self.bucket = s3.Bucket(
            self,
            "Bucket",
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            encryption=kinds.KMS if encryption_key else kinds.S3_MANAGED,
            encryption_key=encryption_key,
            # Without it, KMS would bill a call for every capture.
            bucket_key_enabled=True if encryption_key else None,
            lifecycle_rules=[s3.LifecycleRule(expiration=Duration.days(capture.retention_days))],
            removal_policy=RemovalPolicy.RETAIN,
        )
        if capture.logical_id:
            resource = cast(s3.CfnBucket, self.bucket.node.default_child)
            resource.override_logical_id(capture.logical_id)
        if self.bucket.policy:
            self.bucket.policy.apply_removal_policy(RemovalPolicy.RETAIN)
        acknowledge(self.bucket, "S1", "Access logs would bill for a line beside every capture.")

    def connect(self, functions: Sequence[PythonFunction]) -> None:
        """The functions may write captures and list their names, but can read none."""
        files = self.bucket.arn_for_objects("*")
        for function in functions:
            function.set_variable(ProxyVariable.CAPTURE.value, str(self._percent))
            function.set_variable(ProxyVariable.CAPTURE_BUCKET.value, self.bucket.bucket_name)
            allow(function, ["s3:ListBucket"], self.bucket.bucket_arn)
            allow(function, ["s3:PutObject"], files, why_wild="Each capture is a file.")
            if self._key:
                # S3 decrypts the bucket's own key in order to write with it.
                allow_key_through("s3", function, self._key, "kms:Decrypt", "kms:GenerateDataKey")
