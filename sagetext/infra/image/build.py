"""A CodeBuild project that runs while its stack deploys, unless its result exists."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from aws_cdk import ArnFormat, Duration, Stack
from aws_cdk import aws_codebuild as codebuild
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3_assets as s3_assets
from aws_cdk.aws_logs import ILogGroup, LogGroup
from constructs import Construct

from sagetext.catalog.regions import CODEBUILD
from sagetext.infra.acknowledgments import acknowledge, acknowledge_wildcard
from sagetext.infra.grants import allow, allow_everywhere
from sagetext.infra.image.context import BuildContext
from sagetext.infra.image.guests import GuestLayer
from sagetext.infra.image.job import (
    PULL_ACTIONS,
    PUSH_ACTIONS,
    ArtifactResource,
    ImageResult,
    ObjectResult,
)
from sagetext.infra.logs import Logs, allow_log_key
from sagetext.infra.regions import require_in_region
from sagetext.infra.zips import write_zip
from sagetext.lifecycle.versions import Origin
from sagetext.models.fingerprint import file_digest
from sagetext.models.sources.address import S3Source
from sagetext.sizing.builder import LONGEST_MINUTES

BuildSize = Literal["auto", "small", "medium", "large", "xlarge", "2xlarge"]

_COMPUTE_TYPES = {"auto": "SMALL", "xlarge": "X_LARGE", "2xlarge": "X2_LARGE"}
_BUILD_SPEC = {
    "version": "0.2",
    "phases": {
        "install": {"runtime-versions": {"python": "3.11"}},
        "build": {"commands": ["python3 container/run_build.py"]},
    },
}


class Build(ArtifactResource):
    """Fetches the context's files, puts the Hub token in HF_TOKEN, and runs `commands`.

    Args:
        logs: Its key may also protect the secret, a model in S3 or the result.
        purpose: A word for what it makes, which names its logs.
        commands: Lines of one shell script. They must be fixed text that holds no setting.
        result: What the commands leave behind. The build may write it.
        environment: Variables for the commands, for values known only at deploy time.
        size: A `BuildSize`. Default: auto, which here knows of no model, and so is small.
        hub_token_secret: The name or ARN of a secret that holds a Hub token. Default: none.
        guests: The models that go into the result beside its own. Default: none.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        logs: Logs,
        purpose: str,
        context: BuildContext,
        commands: Sequence[str],
        result: ImageResult | ObjectResult,
        environment: Mapping[str, str] | None = None,
        size: str = "auto",
        arm: bool = False,
        hub_token_secret: str | None = None,
        guests: GuestLayer | None = None,
    ) -> None:
        super().__init__(scope, id, logs=logs, purpose=purpose)
        require_in_region(self, CODEBUILD)
        self.role = iam.Role(
            self, "Role", assumed_by=iam.ServicePrincipal("codebuild.amazonaws.com")
        )
        source = self._upload(context, commands)
        variables = {"UPLOAD_BUCKET": source.s3_bucket_name, **(environment or {})}
        if guests:
            variables["GUESTS_MANIFEST"] = manifest = self._upload_guests(guests)
            origin = replace(result.origin or Origin(), guests=PurePosixPath(manifest).stem)
            result = replace(result, origin=origin)
        if guests and isinstance(result, ImageResult):
            result = replace(result, host_tags=guests.host_tags)
            allow(self.role, PULL_ACTIONS, result.repository.repository_arn)
        if hub_token_secret:
            variables["HUB_TOKEN_SECRET"] = hub_token_secret
            allow(self.role, ["secretsmanager:GetSecretValue"], *self._secret(hub_token_secret))
        if logs.key:
            allow(self.role, ["kms:Decrypt", "kms:GenerateDataKey"], logs.key.key_arn)
            allow_log_key(self.role, logs.key)
        self._allow_writing(result)

        log_name = f"{logs.names.log_group_prefix}{purpose}-build"
        log_group = LogGroup.from_log_group_name(self, "Log", log_name)
        self.project = codebuild.Project(
            self,
            "Project",
            description=f"Builds the {purpose} of {logs.names.name}.",
            # Its own grants would cover every app's files in the CDK's bucket.
            role=self.role.without_policy_updates(),
            source=codebuild.Source.s3(bucket=source.bucket, path=source.s3_object_key),
            build_spec=codebuild.BuildSpec.from_object(_BUILD_SPEC),
            environment=_machine(size, arm=arm, docker=isinstance(result, ImageResult)),
            environment_variables={
                key: codebuild.BuildEnvironmentVariable(value=value)
                for key, value in variables.items()
            },
            logging=codebuild.LoggingOptions(
                cloud_watch=codebuild.CloudWatchLoggingOptions(log_group=log_group)
            ),
            timeout=Duration.minutes(LONGEST_MINUTES),
            queued_timeout=Duration.minutes(30),
        )
        acknowledge(self.project, "CB4", "The key is for build artifacts, and it uploads none.")
        self._allow_running(log_group)
        keeping = logs.keep(self._function, [log_name])
        how = {"Project": self.project.project_name, **keeping}
        if isinstance(result, ImageResult) and result.origin:
            self._allow_promoting(result)
            how["Architecture"] = "arm64" if arm else "amd64"
        self._wait_for(result, how)

    def _upload(self, context: BuildContext, commands: Sequence[str]) -> s3_assets.Asset:
        """The CDK's CLI refuses a file over 1 GiB in a zip, but streams a file asset."""
        downloads: list[dict[str, Any]] = []
        for index, (name, file) in enumerate(context.files.items()):
            if isinstance(file, Path):
                key = self._asset(f"Upload{index}", file).s3_object_key
                downloads.append({"path": name, "object": {"Key": key}})
        downloads += context.s3_downloads()
        for model in context.s3_sources.values():
            self._allow_reading_model(model)
        files = context.with_plan(downloads=downloads, commands=list(commands))
        small = {name: file for name, file in files.items() if isinstance(file, bytes)}
        source = self._asset("Source", write_zip(small))
        actions = ["s3:GetBucketAcl", "s3:GetBucketLocation", "s3:ListBucket"]
        allow(self.role, actions, source.bucket.bucket_arn)
        return source

    def _upload_guests(self, guests: GuestLayer) -> str:
        """Returns the manifest's key. No template names a guest's file, so its size is constant."""
        assets: dict[str, s3_assets.Asset] = {}

        def upload(path: Path) -> str:
            if (digest := file_digest(path)) not in assets:
                file = str(path.resolve())
                assets[digest] = s3_assets.Asset(self, digest, path=file, asset_hash=digest)
            return assets[digest].s3_object_key

        # An asset takes its own copy of the file at once.
        with tempfile.TemporaryDirectory(prefix="sagetext-") as folder:
            path = Path(folder, "guests.json")
            path.write_bytes(guests.manifest(upload))
            key, bucket = upload(path), assets[file_digest(path)].bucket
        uploads = bucket.arn_for_objects(key[: key.rfind("/") + 1] + "*")
        self._allow_reading(uploads)
        acknowledge_wildcard(self.role, uploads, "A policy cannot name each of the guests' files.")
        for model in guests.s3_sources:
            self._allow_reading_model(model)
        return key

    def _asset(self, id: str, path: Path) -> s3_assets.Asset:
        asset = s3_assets.Asset(self, id, path=str(path.resolve()), asset_hash=file_digest(path))
        self._allow_reading(asset.bucket.arn_for_objects(asset.s3_object_key))
        return asset

    def _allow_reading_model(self, model: S3Source) -> None:
        for actions, resource in model.read_access:
            arn = f"arn:{Stack.of(self).partition}:s3:::{resource}"
            allow(self.role, actions, arn, why_wild="The model is every file under its prefix.")

    def _secret(self, secret: str) -> list[str]:
        arn = Stack.of(self).format_arn(
            service="secretsmanager",
            resource="secret",
            resource_name=secret,
            arn_format=ArnFormat.COLON_RESOURCE_NAME,
        )
        # Secrets Manager ends an ARN with six random characters, which people often leave off.
        return [secret, f"{secret}-??????"] if secret.startswith("arn:") else [f"{arn}-??????"]

    def _allow_reading(self, object_arn: str) -> None:
        allow(self.role, ["s3:GetObject", "s3:GetObjectVersion"], object_arn)

    def _allow_writing(self, result: ImageResult | ObjectResult) -> None:
        if isinstance(result, ObjectResult):
            actions = ["s3:PutObject", "s3:AbortMultipartUpload"]
            allow(self.role, actions, result.bucket.arn_for_objects(result.key))
            return
        # Newer versions of Docker ask for the manifest before they push it.
        allow(self.role, [*PUSH_ACTIONS, "ecr:BatchGetImage"], result.repository.repository_arn)
        allow_everywhere(self.role, "ecr:GetAuthorizationToken")

    def _allow_running(self, log_group: ILogGroup) -> None:
        actions = ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:PutLogEvents"]
        allow(self.role, actions, log_group.log_group_arn)
        allow(self._function, ["logs:GetLogEvents"], log_group.log_group_arn)
        acknowledge_wildcard(self, log_group.log_group_arn, "The streams of the build's own log.")
        actions = ["codebuild:StartBuild", "codebuild:BatchGetBuilds", "codebuild:StopBuild"]
        allow(self._function, actions, self.project.project_arn)


def _machine(size: str, *, arm: bool, docker: bool) -> codebuild.BuildEnvironment:
    return codebuild.BuildEnvironment(
        build_image=(
            codebuild.LinuxArmBuildImage.AMAZON_LINUX_2023_STANDARD_3_0
            if arm
            else codebuild.LinuxBuildImage.STANDARD_7_0
        ),
        compute_type=codebuild.ComputeType[_COMPUTE_TYPES.get(size, size.upper())],
        privileged=docker,
    )
