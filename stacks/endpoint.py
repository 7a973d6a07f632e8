"""The endpoint: the only part that bills by the hour, and the one that teardown deletes."""

from urllib.parse import quote

from aws_cdk import CfnOutput
from constructs import Construct

from sagetext.infra.endpoint import TextEndpoint
from sagetext.infra.hosting import Container
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings
from stacks.base import DeploymentStack


class EndpointStack(DeploymentStack):
    def __init__(self, scope: Construct, settings: Settings, *, container: Container) -> None:
        super().__init__(
            scope,
            settings.names.endpoint_stack,
            settings,
            description=f"sagetext: the SageMaker endpoint of {settings.name}",
        )
        endpoint = TextEndpoint(
            self,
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
            encryption_key=self.encryption_key,
            log_retention=self.log_retention,
        )
        self.target = endpoint.target

        # Quoted, so that CloudFormation cannot read part of a path as a reference to a secret.
        model = quote(settings.image if settings.prebuilt else settings.model, safe="/\\:@?=%+~ ")
        model = container.model_package or model
        CfnOutput(self, Output.MODEL, value=model[:1024])
        CfnOutput(self, Output.INSTANCE_TYPE, value=settings.instance_type)
