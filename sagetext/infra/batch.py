"""The role and the bucket of `sagetext batch --sagemaker`. Neither costs anything while unused."""

from aws_cdk import Aws, CfnOutput, Duration, Fn, RemovalPolicy
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from sagetext.infra.acknowledgments import acknowledge, acknowledge_wildcard
from sagetext.infra.grants import allow, allow_everywhere
from sagetext.infra.image import ModelImage
from sagetext.infra.logs import log_group_arn
from sagetext.lifecycle.batch_names import JOB_LOG_GROUP, BatchOutput, batch_pattern, batch_prefix

# For the files of a job whose command was never run again.
_KEEP_FILES = Duration.days(30)


class BatchJobs(Construct):
    """Lets Batch Transform run `image`. The command finds it by the outputs of `NAME-Image`.

    Args:
        name: The deployment's name, with which the bucket's and the jobs' names start.
        image: What the jobs run.
        encryption_key: For the files and the instances' volumes. Default: AWS's keys.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        name: str,
        image: ModelImage,
        encryption_key: kms.IKey | None = None,
    ) -> None:
        super().__init__(scope, id)
        self.bucket = self._bucket(name, encryption_key)
        self.role = iam.Role(
            self, "Role", assumed_by=iam.ServicePrincipal("sagemaker.amazonaws.com")
        )
        image.repository.grant_pull(self.role)
        self._allow_files()
        self._allow_reporting(name)
        outputs = {
            BatchOutput.IMAGE: image.image_uri,
            BatchOutput.PLATFORM: image.instance.platform.value,
            BatchOutput.ROLE: self.role.role_arn,
            BatchOutput.BUCKET: self.bucket.bucket_name,
        }
        if encryption_key:
            actions = ["kms:Decrypt", "kms:DescribeKey", "kms:Encrypt", "kms:GenerateDataKey"]
            # As for the endpoint's role, the grant for the volume has no condition.
            allow(self.role, ["kms:CreateGrant", *actions], encryption_key.key_arn)
            outputs[BatchOutput.KEY] = encryption_key.key_arn
        for key, value in outputs.items():
            CfnOutput(self, key.value, value=value).override_logical_id(key.value)

    def _bucket(self, name: str, key: kms.IKey | None) -> s3.Bucket:
        # The end of the stack's id gives a name that a policy can match, but nobody can guess.
        stack_uuid = Fn.select(2, Fn.split("/", Aws.STACK_ID))
        bucket = s3.Bucket(
            self,
            "Bucket",
            bucket_name=batch_prefix(name) + Fn.select(4, Fn.split("-", stack_uuid)),
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            encryption=s3.BucketEncryption.KMS if key else s3.BucketEncryption.S3_MANAGED,
            encryption_key=key,
            lifecycle_rules=[
                s3.LifecycleRule(
                    expiration=_KEEP_FILES, abort_incomplete_multipart_upload_after=_KEEP_FILES
                )
            ],
            removal_policy=RemovalPolicy.DESTROY,
        )
        acknowledge(bucket, "S1", "Its files last as long as a job, and access logs would bill.")
        return bucket

    def _allow_files(self) -> None:
        inputs, outputs = (self.bucket.arn_for_objects(f"{part}/*") for part in ("input", "output"))
        allow(self.role, ["s3:ListBucket"], self.bucket.bucket_arn)
        reason = "Each job has a folder of its own."
        allow(self.role, ["s3:GetObject"], inputs, why_wild=reason)
        allow(self.role, ["s3:PutObject", "s3:AbortMultipartUpload"], outputs, why_wild=reason)

    def _allow_reporting(self, name: str) -> None:
        group = log_group_arn(self, JOB_LOG_GROUP)
        bare_group = group.removesuffix(":*")
        streams = f"{bare_group}:log-stream:{batch_pattern(name)}*"
        allow(self.role, ["logs:CreateLogGroup", "logs:DescribeLogStreams"], bare_group, group)
        allow(self.role, ["logs:CreateLogStream", "logs:PutLogEvents"], streams)
        allow_everywhere(self.role, "cloudwatch:PutMetricData")
        acknowledge_wildcard(self.role, group, "CloudWatch ends one named group's ARN in :*.")
        acknowledge_wildcard(self.role, streams, "A job's log streams start with its name.")
