"""The URL and its keys, which outlive the endpoint."""

import json
import shlex
from collections.abc import Mapping

from aws_cdk import CfnOutput, Duration
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from sagetext.infra.api import TextApi
from sagetext.infra.api.keys import Key
from sagetext.infra.monitoring import TextMonitoring
from sagetext.infra.target import EndpointTarget
from sagetext.lifecycle.names import DEFAULT_KEY, Output, key_id_output
from sagetext.settings import Settings
from stacks.base import DeploymentStack

_PROMPT = "Machine learning is great for humanity. It helps"


class ApiStack(DeploymentStack):
    def __init__(
        self,
        scope: Construct,
        settings: Settings,
        *,
        endpoint: EndpointTarget,
        environment: Mapping[str, str],
    ) -> None:
        super().__init__(
            scope,
            settings.names.api_stack,
            settings,
            description=f"sagetext: the URL of {settings.name}",
        )
        keys = {name: Key(**key.model_dump()) for name, key in settings.keys.items()}
        api = TextApi(
            self,
            "Api",
            name=settings.name,
            endpoint=endpoint,
            timeout=Duration.seconds(settings.timeout.total_seconds()),
            streaming=settings.streaming,
            auth=settings.auth,
            keys=keys if "keys" in settings.model_fields_set else None,
            rate_limit=settings.rate_limit,
            cors_origins=settings.cors_origins,
            stage=settings.stage,
            resource=settings.resource,
            task=settings.task,
            environment=environment,
            web_adapter_layer=self._layer(settings.web_adapter_layer),
            access_logs=settings.access_logs,
            create_logging_role=settings.create_logging_role,
            encryption_key=self.encryption_key,
            log_retention=self.log_retention,
        )
        if settings.monitoring:
            TextMonitoring(self, "Monitoring", api=api, topic=self._notices(settings))

        CfnOutput(self, Output.URL, value=api.url)
        CfnOutput(self, Output.RESOURCE, value=settings.resource)
        CfnOutput(self, Output.AUTH, value=settings.auth)
        CfnOutput(self, Output.CURL, value=self._curl(api, settings))
        for name, key in api.keys.items():
            CfnOutput(self, key_id_output(name), value=key.key_id)

    def _layer(self, arn: str | None) -> lambda_.ILayerVersion | None:
        return lambda_.LayerVersion.from_layer_version_arn(self, "WebAdapter", arn) if arn else None

    def _notices(self, settings: Settings) -> sns.ITopic | None:
        """The teardown stack's topic, by name."""
        if not settings.notify_email:
            return None
        arn = self.format_arn(service="sns", resource=settings.names.notices_topic)
        return sns.Topic.from_topic_arn(self, "Notices", arn)

    def _curl(self, api: TextApi, settings: Settings) -> str:
        """For a POSIX shell. It fetches the key as it runs, so that no output holds one."""
        predicts = settings.handler or settings.task != "text-generation"
        body = {"input": _PROMPT} if predicts else {"input": _PROMPT, "length": 50}
        words = ["curl", f"{api.url}/{'predict' if predicts else settings.resource}"]
        if api.keys:
            key = api.keys.get(DEFAULT_KEY) or next(iter(api.keys.values()))
            fetch = (
                f"aws apigateway get-api-key --api-key {key.key_id} --include-value "
                f"--query value --output text --region {self.region}"
            )
            words.append(f'-H "x-api-key: $({fetch})"')
        elif settings.auth == "iam":
            words.append(
                f"--aws-sigv4 aws:amz:{self.region}:execute-api "
                '--user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" '
                '-H "x-amz-security-token:$AWS_SESSION_TOKEN"'
            )
        words += ["-H 'Content-Type: application/json'", "-d", shlex.quote(json.dumps(body))]
        return " ".join(words)
