"""The contents of the endpoint stack."""

from urllib.parse import quote

from aws_cdk import CfnOutput

from sagetext.app.outdated import mark_configured
from sagetext.app.stack import BaseStack
from sagetext.infra.endpoint import TextEndpoint
from sagetext.infra.hosting import Container
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings


def add_endpoint(stack: BaseStack, settings: Settings, container: Container) -> TextEndpoint:
    """Adds the SageMaker endpoint that runs `container`, and the outputs that commands read."""
    mark_configured(stack)
    endpoint = TextEndpoint(
        stack,
        "Endpoint",
        name=settings.name,
        container=container,
        instance_type=settings.instance_type,
        min_instances=settings.min_instances,
        max_instances=settings.max_instances,
        target_concurrency=settings.target_concurrency,
        serverless_memory=settings.serverless_memory,
        serverless_concurrency=settings.serverless_concurrency,
        component_memory=settings.component_memory,
        inference_ami_version=settings.inference_ami_version,
        rollback_on_alarm=settings.rollback_on_alarm,
        server_metrics=settings.monitoring,
        encryption_key=stack.encryption_key,
        log_retention=stack.log_retention,
    )

    # Percent-encoded, so that CloudFormation cannot read part of a path as a dynamic reference.
    model = quote(settings.image if settings.prebuilt else settings.model, safe="/\\:@?=%+~ ")
    model = container.model_package or model
    CfnOutput(stack, Output.MODEL, value=model[:1024])
    CfnOutput(stack, Output.INSTANCE_TYPE, value=settings.instance_type)
    return endpoint
