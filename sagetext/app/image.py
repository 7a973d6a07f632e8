"""The contents of the image stack."""

from typing import cast

from aws_cdk import CfnOutput

from sagetext.account.releases.holds import require_hold_stands
from sagetext.app.stack import BaseStack
from sagetext.infra.batch import BatchJobs
from sagetext.infra.image import BuildSize, Handler, ModelImage
from sagetext.infra.image.guests import guest_models
from sagetext.infra.logs import encrypt_log_groups
from sagetext.settings import Settings
from sagetext.settings.rollback import Rollback
from sagetext.settings.workload import builder_size


def add_image(stack: BaseStack, settings: Settings) -> ModelImage:
    """Adds the build of our server with the model inside, and what batch jobs need to run it."""
    if rollback := Rollback.of(settings):
        require_hold_stands(settings, rollback)
    guests = {} if rollback else guest_models(settings)
    image = ModelImage(
        stack,
        "Image",
        name=settings.name,
        model=None if rollback else settings.optional_source,
        instance_type=settings.instance_type,
        image=settings.image,
        precision=settings.precision,
        draft_model=None if rollback else settings.draft_source,
        task=settings.task,
        saved_defaults=settings.saved_defaults,
        guests=guests,
        handler=_handler(settings),
        serverless_memory=settings.serverless_memory,
        fallback_instance_type=settings.fallback_instance_type,
        limits=settings,
        hub_token_secret=settings.hub_token_secret,
        build_size=cast("BuildSize", builder_size(settings)) if guests else settings.build_size,
        keep_images=settings.keep_images,
        kept_tag=rollback.tag if rollback else None,
        label=settings.model,
        encryption_key=stack.encryption_key,
        log_retention=stack.log_retention,
    )
    if settings.names.is_main:
        key = stack.encryption_key
        BatchJobs(stack, "Batch", name=settings.name, image=image, encryption_key=key)
    encrypt_log_groups(stack, stack.encryption_key)
    CfnOutput(
        stack,
        "ImageUri",
        value=image.image_uri,
        description="Give this as `image` to run the same image in another deployment",
    )
    return image


def _handler(settings: Settings) -> Handler | None:
    if settings.handler is None:
        return None
    file, _, class_name = settings.handler.rpartition(":")
    requirements = settings.handler_requirements
    return Handler(
        file=settings.path(file),
        class_name=class_name,
        requirements=settings.path(requirements) if requirements else None,
        files=[settings.path(text) for text in settings.handler_files],
        models=settings.handler_models,
    )
