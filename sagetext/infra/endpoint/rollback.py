"""Blue/green updates that go back to the old fleet when the new one fails requests."""

from aws_cdk import Aws, Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk.aws_sagemaker import CfnEndpoint
from constructs import Construct

from sagetext.infra.endpoint.role import EndpointRole
from sagetext.infra.target import EndpointTarget

_BAKE_SECONDS = 300


def rollback_config(
    scope: Construct,
    target: EndpointTarget,
    role: EndpointRole,
    *,
    config_name: str,
    instances: int,
) -> CfnEndpoint.DeploymentConfigProperty:
    prefix = f"{target.endpoint_name}-rollback"
    role.allow(
        ["cloudwatch:DescribeAlarms"],
        [f"arn:{Aws.PARTITION}:cloudwatch:{Aws.REGION}:{Aws.ACCOUNT_ID}:alarm:{prefix}*"],
        "Naming the alarm's ARN would make a dependency cycle: role, alarm, config, role.",
    )
    alarm = cloudwatch.Metric(
        namespace="AWS/SageMaker",
        metric_name="Invocation5XXErrors",
        # The new fleet alone: a failing old one must not block the update that repairs it.
        dimensions_map=target.dimensions | {"EndpointConfigName": config_name},
        statistic="Sum",
        period=Duration.minutes(1),
    ).create_alarm(
        scope,
        "RollbackAlarm",
        # A new name makes a new alarm. An updated one would keep the state of the failed fleet.
        alarm_name=f"{prefix}-{config_name}",
        alarm_description=f"The new fleet of {target.endpoint_name} fails requests or times out.",
        threshold=1,
        evaluation_periods=3,
        datapoints_to_alarm=2,
        treat_missing_data=cloudwatch.TreatMissingData.NOT_BREACHING,
    )
    # A canary may take half the instances at most, so it needs two.
    canary = CfnEndpoint.CapacitySizeProperty(type="INSTANCE_COUNT", value=1)
    return CfnEndpoint.DeploymentConfigProperty(
        blue_green_update_policy=CfnEndpoint.BlueGreenUpdatePolicyProperty(
            traffic_routing_configuration=CfnEndpoint.TrafficRoutingConfigProperty(
                type="CANARY" if instances > 1 else "ALL_AT_ONCE",
                canary_size=canary if instances > 1 else None,
                wait_interval_in_seconds=_BAKE_SECONDS,
            )
        ),
        auto_rollback_configuration=CfnEndpoint.AutoRollbackConfigProperty(
            alarms=[CfnEndpoint.AlarmProperty(alarm_name=alarm.alarm_name)]
        ),
    )
