"""The server's own figures, carried from its log to CloudWatch."""

from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_logs as logs
from constructs import Construct

from sagetext.contract.metrics import LOGGED_METRICS, METRICS_EVENT


def server_metric(name: str, field: str) -> cloudwatch.Metric:
    """The metric of the deployment `name` that follows this field of the server's log."""
    (metric,) = (metric for metric in LOGGED_METRICS if metric.field == field)
    return cloudwatch.Metric(namespace=_namespace(name), metric_name=metric.name)


class ServerMetrics(Construct):
    """A filter for each figure. The log group must exist first."""

    def __init__(self, scope: Construct, id: str, *, name: str, log_group_name: str) -> None:
        super().__init__(scope, id)
        for metric in LOGGED_METRICS:
            logs.CfnMetricFilter(
                self,
                metric.name,
                log_group_name=log_group_name,
                filter_pattern=f'{{ ($.event = "{METRICS_EVENT}") && ($.{metric.field} >= 0) }}',
                metric_transformations=[
                    logs.CfnMetricFilter.MetricTransformationProperty(
                        metric_namespace=_namespace(name),
                        metric_name=metric.name,
                        metric_value=f"$.{metric.field}",
                        unit=metric.unit,
                    )
                ],
            )


def _namespace(name: str) -> str:
    # A filter's dimensions can only come from the log line, so the name goes here.
    return f"sagetext/{name}"
