"""Deleting a deployment's endpoint stack when its time is up, with no laptop involved."""

from datetime import timedelta

from aws_cdk import ArnFormat, Duration, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as subscriptions
from constructs import Construct

from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.functions import python_function
from sagetext.infra.grants import allow
from sagetext.lifecycle.expiry import format_lifetime
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.records import Record
from sagetext.lifecycle.teardown import Lifetimes, Variable


class EndpointTeardown(Construct):
    """Deletes the stack `NAME-Endpoint`. Put it in another stack, which is deployed first.

    Args:
        name: The deployment's name. Stacks are known by name, so no export can block a deletion.
        expires_after: Time since the last change to any of the stacks. Default: never.
        idle_after: Time in service without a request. Default: never.
        notify_email: Warned of an expiry, and told of a teardown. Default: nobody.
        log_retention: Default: two weeks.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        name: str,
        expires_after: Duration | None = None,
        idle_after: Duration | None = None,
        notify_email: str | None = None,
        log_retention: logs.RetentionDays = logs.RetentionDays.TWO_WEEKS,
    ) -> None:
        super().__init__(scope, id)
        self._names = Names(name)
        lifetimes = Lifetimes(_timedelta(expires_after), _timedelta(idle_after))
        self.function = python_function(
            self,
            "Function",
            handler="teardown.py",
            description=f"Deletes the stack {self._names.endpoint_stack} when it is due.",
            log_group_name=f"{self._names.log_group_prefix}teardown",
            log_retention=log_retention,
            timeout=Duration.seconds(50),
            environment={
                Variable.DEPLOYMENT_NAME.value: name,
                Variable.EXPIRES_AFTER.value: format_lifetime(lifetimes.expires_after),
                Variable.IDLE_AFTER.value: format_lifetime(lifetimes.idle_after),
            },
        )
        self.topic = self._add_topic(notify_email) if notify_email else None
        if lifetimes.shortest:
            self._allow_teardown()
            self._schedule(lifetimes.shortest)
        if lifetimes.idle_after:
            self._allow_counting_requests()

    def _schedule(self, shortest: timedelta) -> None:
        minutes = 5 if shortest >= timedelta(hours=1) else 1
        events.Rule(
            self,
            "Schedule",
            schedule=events.Schedule.rate(Duration.minutes(minutes)),
            targets=[targets.LambdaFunction(self.function)],
        )

    def _allow_teardown(self) -> None:
        # CloudFormation deletes with the stack's own role, so this one needs nothing of SageMaker.
        stacks = {
            name: self._arn("cloudformation", "stack", f"{name}/*") for name in self._names.stacks
        }
        allow(
            self.function,
            ["cloudformation:DescribeStacks", "cloudformation:DescribeStackEvents"],
            *stacks.values(),
        )
        allow(self.function, ["cloudformation:DeleteStack"], stacks[self._names.endpoint_stack])
        for arn in stacks.values():
            acknowledge_wildcard(self, arn, "One named stack's ARN ends in a random id.")
        records = {
            record: self._arn("ssm", "parameter", self._names.parameter_prefix[1:] + record)
            for record in Record
        }
        allow(self.function, ["ssm:GetParameter"], *records.values())
        allow(
            self.function,
            ["ssm:PutParameter"],
            records[Record.LAST_TEARDOWN],
            records[Record.WARNED_OF],
        )

    def _allow_counting_requests(self) -> None:
        endpoint = self._arn("sagemaker", "endpoint", self._names.endpoint)
        allow(self.function, ["sagemaker:DescribeEndpoint"], endpoint)
        allow(self.function, ["cloudwatch:GetMetricData"], "*")
        acknowledge_wildcard(self, "*", "GetMetricData takes no resource.")

    def _add_topic(self, email: str) -> sns.Topic:
        topic = sns.Topic(self, "Notices", topic_name=self._names.notices_topic, enforce_ssl=True)
        topic.add_subscription(subscriptions.EmailSubscription(email))
        topic.grant_publish(self.function)
        # The policy that enforces TLS replaces the default one, which let alarms publish.
        topic.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal("cloudwatch.amazonaws.com")],
                actions=["sns:Publish"],
                resources=[topic.topic_arn],
                conditions={"StringEquals": {"aws:SourceAccount": Stack.of(self).account}},
            )
        )
        self.function.add_environment(Variable.TOPIC_ARN.value, topic.topic_arn)
        return topic

    def _arn(self, service: str, resource: str, name: str) -> str:
        return Stack.of(self).format_arn(
            service=service,
            resource=resource,
            resource_name=name,
            arn_format=ArnFormat.SLASH_RESOURCE_NAME,
        )


def _timedelta(duration: Duration | None) -> timedelta | None:
    return timedelta(seconds=duration.to_seconds()) if duration else None
