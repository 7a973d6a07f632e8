"""The `.tar.gz` that a managed image finds at /opt/ml/model, and the build that makes it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from aws_cdk import Aws, Duration, RemovalPolicy, Stack
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from sagetext.contract.variables import ServerVariable
from sagetext.export.artifact import IMAGE_PYTHON
from sagetext.host.paths import PACKAGE
from sagetext.infra.acknowledgments import acknowledge
from sagetext.infra.image.build import Build
from sagetext.infra.image.context import BuildContext
from sagetext.infra.image.guests import GuestLayer, GuestModel, guest_models
from sagetext.infra.image.job import KeptImage, ObjectResult
from sagetext.infra.image.repository import image_repository
from sagetext.infra.logs import RETENTION, Logs
from sagetext.infra.target import template_text
from sagetext.infra.zips import source_files
from sagetext.lifecycle.versions import VLLM_ARTIFACT, Origin, artifact_key
from sagetext.settings import Settings
from sagetext.settings.workload import builder_size
from sagetext.sizing.fitting import build_limits

# What the build imports, beside the server's own files.
_BUILD_FILES = ("export", "catalog/vllm.py", "catalog/vllm_loadable.txt")
_COMMANDS = (
    "python3 -m venv venv",
    "venv/bin/pip install --no-deps --no-compile --only-binary :all: -r container/requirements.txt",
    "venv/bin/python -m sagetext.export build.json model.tar.gz",
    "python3 -c 'import sys, boto3; boto3.client(\"s3\").upload_file(*sys.argv[1:])' "
    'model.tar.gz "$ARTIFACT_BUCKET" "$ARTIFACT_KEY"',
)


def weights_artifact(stack: Stack, settings: Settings) -> str:
    """The checkpoint alone, for a server that loads it with code of its own."""
    return build_artifact(stack, settings, _model_context(settings, "weights"))


def vllm_artifact(stack: Stack, settings: Settings, weights: str) -> str:
    """The checkpoint, with the flags that follow from it. `weights` is any known fingerprint."""
    context = _model_context(settings, "vllm")
    context.plan |= {"name": settings.served_name, "precision": settings.precision}
    context.limits |= {
        "default_vllm": settings.runs_default_vllm,
        "saved_defaults": settings.saved_defaults,
    }
    origin = Origin(template_text(settings.model), weights, VLLM_ARTIFACT)
    adapters = {
        # Synthesis has refused any base but the host.
        name: replace(each, model=replace(each.source, base=each.source.base and settings.source))
        for name, each in guest_models(settings).items()
    }
    return build_artifact(stack, settings, context, origin, adapters)


def kept_artifact(stack: Stack, settings: Settings, tag: str, origin: Origin | None = None) -> str:
    """Builds nothing: the version is in the bucket already, or `origin` puts it on the Hub."""
    bucket, address, logs = _bucket(stack, settings)
    KeptImage(
        stack,
        "Artifact",
        logs=logs,
        result=ObjectResult(bucket, artifact_key(tag), settings.keep_images, origin),
    )
    return f"{address}/{artifact_key(tag)}"


def export_context(settings: Settings, server: Literal["torchserve", "triton"]) -> BuildContext:
    """The prepared model and our engine, with wheels for the image's Python."""
    context = _model_context(settings, server)
    variables = settings.server_environment
    # The endpoint's environment carries all of them, so only these are worth a new build.
    built_in = ("NAME", "TASK", "PRECISION", "MAX_BATCH_SIZE", "MAX_QUEUE", "SAVED_DEFAULTS")
    names = (ServerVariable[name].value for name in built_in)
    context.plan |= {
        "variables": {name: variables[name] for name in names if name in variables},
        "python": IMAGE_PYTHON,
        "arm": settings.instance.graviton,
        "gpu": settings.instance.gpus > 0,
    }
    return context


def _model_context(settings: Settings, kind: str) -> BuildContext:
    context = BuildContext(plan={"kind": kind, "task": settings.task})
    context.add_model(settings.source, settings.task)
    context.limits |= build_limits(settings.hosting, settings)
    return context


def build_artifact(
    stack: Stack,
    settings: Settings,
    context: BuildContext,
    origin: Origin | None = None,
    guests: Mapping[str, GuestModel] | None = None,
) -> str:
    """Returns the `s3://` address. It is made of names alone, so no stack exports it."""
    context.files |= source_files(PACKAGE.parent, [f"sagetext/{name}" for name in _BUILD_FILES])
    bucket, address, logs = _bucket(stack, settings)
    layer = GuestLayer(guests, settings.source, context.digest) if guests else None
    key = artifact_key(layer.tag if layer else context.digest)
    Build(
        stack,
        "Artifact",
        logs=logs,
        purpose="artifact",
        context=context,
        commands=_COMMANDS,
        result=ObjectResult(bucket, key, settings.keep_images, origin),
        environment={"ARTIFACT_BUCKET": bucket.bucket_name, "ARTIFACT_KEY": key},
        size=builder_size(settings),
        arm=settings.instance.graviton,
        hub_token_secret=settings.hub_token_secret,
        guests=layer,
    )
    return f"{address}/{key}"


def _bucket(stack: Stack, settings: Settings) -> tuple[s3.Bucket, str, Logs]:
    """The bucket of the artifacts, its `s3://` address, and the job's logs, under its key."""
    # A deployment's name may be too long for a bucket's.
    short_name = hashlib.sha256(settings.name.encode()).hexdigest()[:12]
    bucket_name = f"sagetext-{short_name}-{Aws.ACCOUNT_ID}-{Aws.REGION}"
    # The endpoint's role may use this key, and so can read the artifact.
    encryption_key = (
        kms.Key.from_key_arn(stack, "ArtifactKey", settings.kms_key) if settings.kms_key else None
    )
    # Under the ids that the sagetext backend gives it. This stack is updated before the endpoint,
    # so a change of backend would otherwise delete the image that the endpoint still runs.
    image_repository(Construct(stack, "Image"), settings.name, encryption_key)
    bucket = s3.Bucket(
        stack,
        "Artifacts",
        bucket_name=bucket_name,
        block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
        enforce_ssl=True,
        encryption_key=encryption_key,
        lifecycle_rules=[
            s3.LifecycleRule(abort_incomplete_multipart_upload_after=Duration.days(1))
        ],
        removal_policy=RemovalPolicy.DESTROY,
    )
    acknowledge(bucket, "S1", "Only the build writes here, and only the endpoint reads.")
    logs = Logs(settings.names, RETENTION[settings.log_retention_days], encryption_key)
    return bucket, f"s3://{bucket_name}", logs
