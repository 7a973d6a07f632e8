"""Deleting a deployment's stacks when they are due or dropped, with no laptop involved."""

import json
from collections.abc import Sequence
from datetime import timedelta

from aws_cdk import CustomResource, Duration, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as subscriptions
from constructs import Construct

from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.functions import python_function
from sagetext.infra.grants import allow, allow_everywhere, allow_on_stacks, own_arn
from sagetext.infra.logs import Logs
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.records import Record
from sagetext.lifecycle.removal.expiry import format_lifetime
from sagetext.lifecycle.removal.scheduled_check import Lifetimes, Variable

_SWEEP_TIMEOUT = Duration.minutes(15)


class EndpointTeardown(Construct):
    """Deletes the stack `NAME-Endpoint`. Put it in another stack, which is deployed first.

    Args:
        name: The deployment's name. Stacks are known by name, so no export can block a deletion.
        expires_after: Time since the last change to any of the stacks. Default: never.
        idle_after: Time in service without a request. Default: never.
        notify_email: Warned of an expiry, and told of a teardown. Default: nobody.
        models: The further models, whose stacks are `NAME-Endpoint-MODEL` and `NAME-Image-MODEL`.
            Those of any other model are deleted, once the API has stopped using it, so even an
            empty list starts the schedule. Default: no stack of a further model is touched.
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
        models: Sequence[str] | None = None,
        log_retention: logs.RetentionDays = logs.RetentionDays.TWO_WEEKS,
    ) -> None:
        super().__init__(scope, id)
        self.names, self.models = Names(name), list(models or ())
        self.logs = Logs(self.names, log_retention)
        lifetimes = Lifetimes(_timedelta(expires_after), _timedelta(idle_after))
        self.function = python_function(
            self,
            "Function",
            handler="teardown.py",
            description=f"Deletes the stack {self.names.endpoint_stack} when it is due.",
            logs=self.logs,
            purpose="teardown",
            timeout=Duration.seconds(50),
            environment={
                Variable.DEPLOYMENT_NAME.value: name,
                Variable.EXPIRES_AFTER.value: format_lifetime(lifetimes.expires_after),
                Variable.IDLE_AFTER.value: format_lifetime(lifetimes.idle_after),
            },
        )
        self.topic = self._add_topic(notify_email) if notify_email else None
        if models is not None:
            self.function.add_environment(Variable.MODELS.value, json.dumps(self.models))
        # Synthesis cannot tell that a model has just been dropped, so models need no lifetime.
        if lifetimes.shortest or models is not None:
            self._allow_teardown(of_further=models is not None)
            self._schedule(lifetimes.shortest)
        if lifetimes.idle_after:
            allow_everywhere(self.function, "cloudwatch:GetMetricData")

    def _schedule(self, shortest: timedelta | None) -> None:
        minutes = 1 if shortest and shortest < timedelta(hours=1) else 5
        events.Rule(
            self,
            "Schedule",
            schedule=events.Schedule.rate(Duration.minutes(minutes)),
            targets=[targets.LambdaFunction(self.function)],
        )

    def _allow_teardown(self, *, of_further: bool) -> None:
        # CloudFormation deletes with the stack's own role, so this one only reads SageMaker.
        names = self.names
        models = [names, names.of("*")] if of_further else [names]
        further_stacks = names.of("*").own_stacks if of_further else ()
        reading = ["cloudformation:DescribeStacks", "cloudformation:DescribeStackEvents"]
        allow_on_stacks(self.function, reading, *names.stacks, *further_stacks)
        # Even with no lifetime, the main model's stack must go if its endpoint is deleted by hand.
        deleting = ["cloudformation:CancelUpdateStack", "cloudformation:DeleteStack"]
        allow_on_stacks(self.function, deleting, names.endpoint_stack, *further_stacks)
        if of_further:
            allow_everywhere(self.function, "cloudformation:ListStacks")

        def parameters(*records: Record) -> list[str]:
            paths = (record.parameter(each) for each in models for record in records)
            return [own_arn(self, "ssm", f"parameter{path}") for path in dict.fromkeys(paths)]

        written = parameters(Record.LAST_TEARDOWN, Record.WARNED_OF)
        read = [*parameters(Record.LAST_DEPLOY, Record.POSTPONED_UNTIL), *written]
        allow(self.function, ["ssm:GetParameter"], *read)
        allow(self.function, ["ssm:PutParameter"], *written)
        endpoints = [own_arn(self, "sagemaker", f"endpoint/{m.endpoint}") for m in models]
        components = [
            own_arn(self, "sagemaker", f"inference-component/{m.component}") for m in models
        ]
        allow(self.function, ["sagemaker:DescribeEndpoint"], *endpoints)
        allow(self.function, ["sagemaker:DescribeInferenceComponent"], *components)
        for arn in (arn for arn in (*written, *endpoints, *components) if "*" in arn):
            acknowledge_wildcard(self, arn, "A dropped model's name is no longer in the settings.")

    def _add_topic(self, email: str) -> sns.Topic:
        topic = sns.Topic(self, "Notices", topic_name=self.names.notices_topic, enforce_ssl=True)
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


class Sweep(Construct):
    """Makes `cdk destroy --all` also delete the stacks that have left the app.

    Put it in `NAME-Teardown`, whose deletion then waits for every model's stacks to go.

    Args:
        teardown: Gives the names, and the further models in case stacks may not be listed.
        main_stacks: While any of these exists, the deployment is wanted and nothing is deleted.
    """

    def __init__(
        self, scope: Construct, id: str, *, teardown: EndpointTeardown, main_stacks: list[str]
    ) -> None:
        super().__init__(scope, id)
        names = teardown.names
        self.function = python_function(
            self,
            "Function",
            handler="sweep.py",
            description=f"Deletes the dropped models of {names.name} when it is destroyed.",
            logs=teardown.logs,
            purpose="sweep",
            timeout=_SWEEP_TIMEOUT,
        )
        further = names.of("*").own_stacks
        former = [stack for stack in names.own_stacks if stack not in main_stacks]
        allow_on_stacks(self.function, ["cloudformation:DescribeStacks"], *names.stacks, *further)
        allow_on_stacks(self.function, ["cloudformation:DeleteStack"], *former, *further)
        allow_everywhere(self.function, "cloudformation:ListStacks")

        others = self.node.children
        resource = CustomResource(
            self,
            "Resource",
            resource_type="Custom::SagetextSweep",
            service_token=self.function.function_arn,
            # The default is an hour, for which a function that cannot start would hold the stack.
            service_timeout=_SWEEP_TIMEOUT.plus(Duration.minutes(1)),
            properties={"Name": names.name, "MainStacks": main_stacks, "Models": teardown.models},
        )
        # If the sweep fails, the schedule stays, and what is left still expires.
        resource.node.add_dependency(*others, teardown)


def _timedelta(duration: Duration | None) -> timedelta | None:
    return timedelta(seconds=duration.to_seconds()) if duration else None
