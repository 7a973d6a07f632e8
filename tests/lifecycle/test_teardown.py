"""The scheduled look at a deployment: when it deletes, and all the times that it must not."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.names import DEPLOYMENT_TAG, VARIANT, Names
from sagetext.lifecycle.records import Outcome, Reason, Record, Records, Teardown
from sagetext.lifecycle.removal.expiry import describe_stack
from sagetext.lifecycle.removal.scheduled_check import Finding, Lifetimes, Snapshot, Watch

HOUR = timedelta(hours=1)
DAY = 24 * HOUR
TEMPLATE = json.dumps(
    {
        "Resources": {"Handle": {"Type": "AWS::SNS::Topic"}},
        "Outputs": {"InstanceType": {"Value": "ml.t2.medium"}},
    }
)
MINUTE = timedelta(minutes=1)
NOT_FOUND = {"code": "ValidationException", "message": 'Could not find endpoint "shop-endpoint".'}
ON_INSTANCES = {"EndpointName": "shop-endpoint", "VariantName": VARIANT}
ON_A_COMPONENT = {"InferenceComponentName": "shop-component"}


class Deployed:
    """A deployment's stacks, made just now. Times are counted from then."""

    def __init__(self, aws, name):
        self.aws = aws
        self.names = Names(name)
        self.records = Records(aws.client("ssm"), self.names)
        self.topic = aws.client("sns").create_topic(Name=f"{name}-notices")["TopicArn"]
        for stack in self.names.stacks:
            self.create(stack)
        self.start = datetime.now(UTC)
        self.endpoint_is("InService")

    def create(self, stack):
        self.aws.client("cloudformation").create_stack(
            StackName=stack,
            TemplateBody=TEMPLATE,
            Tags=[{"Key": DEPLOYMENT_TAG, "Value": self.names.deployment}],
        )

    def record_of(self, stack):
        """moto's own, through which a test can put a stack in any state."""
        from moto.cloudformation.models import cloudformation_backends

        return cloudformation_backends["123456789012"]["us-east-1"].get_stack(stack)

    def endpoint_is(self, status, **more):
        variants = [{"VariantName": VARIANT, **more}]
        endpoint = {"EndpointStatus": status, "ProductionVariants": variants}
        self.aws.answer("DescribeEndpoint", lambda _: endpoint)

    def count(self, after, dimensions, metric="Invocations", value=1):
        point = {
            "MetricName": metric,
            "Dimensions": [{"Name": name, "Value": text} for name, text in dimensions.items()],
            "Timestamp": self.start + after,
            "Value": value,
        }
        self.aws.client("cloudwatch").put_metric_data(Namespace="AWS/SageMaker", MetricData=[point])

    def look(self, after, expires=None, idle=None):
        watch = Watch(self.aws, self.names, Lifetimes(expires, idle), self.topic)
        snapshot = Snapshot(self.aws.client("cloudformation"), self.names, None)
        return watch.look(self.start + after, snapshot)

    @property
    def missing(self):
        cloudformation = self.aws.client("cloudformation")
        return [name for name in self.names.stacks if not describe_stack(cloudformation, name)]

    @property
    def emails(self):
        return [f"{sent['Subject']}\n{sent['Message']}" for sent in self.aws.made("Publish")]


@pytest.fixture
def shop(aws):
    return Deployed(aws, "shop")


def test_an_expiry_deletes_this_endpoint_stack_and_no_other(aws, shop):
    others = [Deployed(aws, name) for name in ("shop-2", "my-shop")]
    assert shop.look(23 * HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.missing == []
    assert shop.look(25 * HOUR, expires=DAY) is Finding.DELETING
    assert shop.look(26 * HOUR, expires=DAY) is Finding.NO_ENDPOINT
    assert shop.missing == ["shop-Endpoint"]
    assert [other.missing for other in others] == [[], []]
    done = Teardown(shop.start + 25 * HOUR, Reason.EXPIRED, Outcome.DONE)
    assert shop.records.last_teardown() == done


def test_never_is_never(shop):
    assert shop.look(1000 * DAY) is Finding.NOT_DUE


@pytest.mark.parametrize("stack", Names("shop").stacks)
def test_nothing_is_deleted_while_any_stack_changes(shop, stack):
    shop.record_of(stack).status = "UPDATE_IN_PROGRESS"
    assert shop.look(1.9 * HOUR, expires=HOUR, idle=HOUR) is Finding.CHANGING
    assert shop.missing == []


@pytest.mark.parametrize("lifetime", [{"expires": DAY}, {"idle": DAY}])
@pytest.mark.parametrize(
    ("stack", "status"),
    [
        ("shop-Api", "CREATE_IN_PROGRESS"),
        ("shop-Api", "UPDATE_IN_PROGRESS"),
        ("shop-Api", "DELETE_IN_PROGRESS"),
        ("shop-Image", "UPDATE_ROLLBACK_IN_PROGRESS"),
        ("shop-Teardown", "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS"),
        ("shop-Endpoint", "CREATE_IN_PROGRESS"),
    ],
)
def test_a_stuck_stack_holds_nothing_up(shop, stack, status, lifetime):
    shop.record_of(stack).status = status
    # It may well go on reporting.
    shop.record_of(stack).events[-1].timestamp += DAY
    if stack == "shop-Endpoint":
        shop.endpoint_is("Creating")
    assert shop.look(23 * HOUR, **lifetime) is Finding.NOT_DUE
    assert shop.look(DAY + MINUTE, **lifetime) is Finding.DELETING
    assert shop.missing == ["shop-Endpoint"]


def test_a_stuck_stack_does_not_make_a_busy_endpoint_idle(shop):
    shop.record_of("shop-Endpoint").status = "UPDATE_IN_PROGRESS"
    shop.count(5 * HOUR, ON_INSTANCES)
    assert shop.look(5.5 * HOUR, idle=HOUR) is Finding.NOT_DUE


def test_an_endpoints_own_stuck_update_is_cancelled_so_that_it_can_go(aws, shop):
    stack = shop.record_of("shop-Endpoint")
    stack.status = "UPDATE_IN_PROGRESS"
    aws.answer("CancelUpdateStack", lambda _: {"ResponseMetadata": {}})
    assert shop.look(23 * HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.look(25 * HOUR, expires=DAY) is Finding.CHANGING
    assert aws.made("CancelUpdateStack") == [{"StackName": stack.stack_id}]
    stack.status = "UPDATE_ROLLBACK_IN_PROGRESS"
    assert shop.look(26 * HOUR, expires=DAY) is Finding.REFUSED
    assert "stuck in UPDATE_ROLLBACK_IN_PROGRESS" in shop.emails[-1]
    stack.status = "UPDATE_ROLLBACK_COMPLETE"
    assert shop.look(27 * HOUR, expires=DAY) is Finding.DELETING


@pytest.mark.parametrize("lifetime", [{}, {"expires": DAY}, {"idle": MINUTE}])
def test_the_stack_of_an_endpoint_that_was_deleted_by_hand_goes_at_once(aws, shop, lifetime):
    aws.refuse("DescribeEndpoint", **NOT_FOUND)
    # The next deploy has begun, and will need it gone.
    shop.record_of("shop-Image").status = "UPDATE_IN_PROGRESS"
    assert shop.look(MINUTE, **lifetime) is Finding.DELETING
    assert shop.look(2 * MINUTE, **lifetime) is Finding.NO_ENDPOINT
    assert shop.missing == ["shop-Endpoint"]
    assert shop.records.last_teardown() == Teardown(shop.start + MINUTE, Reason.LOST, Outcome.DONE)
    (email,) = shop.emails
    assert "by hand" in email and "sagetext deploy" in email


def test_an_endpoint_that_is_being_deleted_or_has_lost_its_component_is_lost(aws, shop):
    shop.endpoint_is("InService", ManagedInstanceScaling={"Status": "ENABLED"})
    aws.answer("DescribeInferenceComponent", lambda _: {"InferenceComponentStatus": "InService"})
    assert shop.look(HOUR) is Finding.NOT_DUE
    aws.refuse("DescribeInferenceComponent", **NOT_FOUND)
    assert shop.look(HOUR) is Finding.DELETING
    shop.create("shop-Endpoint")
    shop.endpoint_is("Deleting")
    assert shop.look(HOUR) is Finding.DELETING


def test_an_endpoint_that_is_not_made_yet_or_cannot_be_seen_is_not_lost(aws, shop):
    aws.refuse("DescribeEndpoint", **NOT_FOUND)
    shop.record_of("shop-Endpoint").status = "CREATE_IN_PROGRESS"
    assert shop.look(MINUTE, expires=DAY) is Finding.CHANGING
    shop.record_of("shop-Endpoint").status = "CREATE_COMPLETE"
    for code in ("AccessDeniedException", "ThrottlingException", "ValidationException"):
        aws.refuse("DescribeEndpoint", code)
        assert shop.look(HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.look(2 * DAY, expires=DAY) is Finding.DELETING


def test_a_stack_of_ones_own_may_hold_an_endpoint_of_another_name(aws, shop):
    cloudformation = aws.client("cloudformation")
    for stack in ("shop-Teardown", "shop-Endpoint"):
        cloudformation.delete_stack(StackName=stack)
        cloudformation.create_stack(StackName=stack, TemplateBody=TEMPLATE)
    aws.refuse("DescribeEndpoint", **NOT_FOUND)
    assert shop.look(HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.look(2 * DAY, expires=DAY) is Finding.DELETING


def test_somebody_elses_stack_that_has_the_endpoints_name_never_expires(aws, shop):
    cloudformation = aws.client("cloudformation")
    cloudformation.delete_stack(StackName="shop-Endpoint")
    cloudformation.create_stack(StackName="shop-Endpoint", TemplateBody=TEMPLATE)
    assert shop.look(2 * DAY, expires=DAY) is Finding.NO_ENDPOINT
    assert shop.missing == []


def test_a_protected_stack_stays_though_its_endpoint_is_lost(aws, shop):
    aws.refuse("DescribeEndpoint", **NOT_FOUND)
    shop.record_of("shop-Endpoint").enable_termination_protection = True
    assert [shop.look(HOUR), shop.look(2 * HOUR)] == [Finding.REFUSED] * 2
    (email,) = shop.emails
    assert "No deploy can restore" in email and "billing" not in email


def test_nothing_is_deleted_between_two_stacks_of_a_long_deploy(shop):
    # The image took longer to build than the endpoint may live.
    shop.record_of("shop-Image").events[-1].timestamp += timedelta(minutes=50)
    assert shop.look(timedelta(minutes=52), expires=HOUR / 2) is Finding.CHANGING
    assert shop.look(timedelta(minutes=61), expires=HOUR / 2) is Finding.DELETING


def test_a_change_set_that_nobody_ran_does_not_stop_the_clock(shop):
    shop.record_of("shop-Api").status = "REVIEW_IN_PROGRESS"
    assert shop.look(2 * DAY, expires=DAY) is Finding.DELETING


def test_a_deploy_with_no_change_starts_the_clock_again(shop):
    shop.records.set_time(Record.LAST_DEPLOY, shop.start + 7 * DAY)
    assert shop.look(7 * DAY + HOUR, expires=2 * HOUR) is Finding.NOT_DUE
    assert shop.look(7 * DAY + 2 * HOUR, expires=2 * HOUR) is Finding.DELETING


@pytest.mark.parametrize("lifetime", [{"expires": DAY}, {"idle": DAY}])
def test_a_postponement_holds_until_its_time(shop, lifetime):
    shop.records.set_time(Record.POSTPONED_UNTIL, shop.start + 30 * HOUR)
    assert shop.look(29 * HOUR, **lifetime) is Finding.NOT_DUE
    assert shop.look(30 * HOUR, **lifetime) is Finding.DELETING


def test_an_old_postponement_does_not_shorten_a_life(shop):
    shop.records.set_time(Record.POSTPONED_UNTIL, shop.start + HOUR)
    assert shop.look(2 * HOUR, expires=DAY) is Finding.NOT_DUE


def test_termination_protection_is_respected_and_reported_once(aws, shop):
    shop.record_of("shop-Endpoint").enable_termination_protection = True
    assert [shop.look(days * DAY, expires=DAY) for days in (2, 3)] == [Finding.REFUSED] * 2
    assert aws.made("DeleteStack") == []
    (email,) = shop.emails
    assert "Termination protection" in email


def test_a_refused_deletion_is_reported_once_and_tried_again(aws, shop):
    aws.refuse("DeleteStack", message="An SCP forbids it", times=2)
    findings = [shop.look(days * DAY, expires=DAY) for days in (2, 3, 4, 5)]
    assert findings == [Finding.REFUSED, Finding.REFUSED, Finding.DELETING, Finding.NO_ENDPOINT]
    failed, done = shop.emails
    assert "An SCP forbids it" in failed
    assert "was torn down" in done


def test_a_deletion_that_fails_later_is_reported_and_tried_again(aws, shop):
    aws.answer("DeleteStack", lambda _: {"ResponseMetadata": {}})
    shop.look(2 * DAY, expires=DAY)
    shop.record_of("shop-Endpoint").status = "DELETE_FAILED"
    assert [shop.look(days * DAY, expires=DAY) for days in (3, 4)] == [Finding.DELETING] * 2
    assert shop.records.last_teardown().outcome is Outcome.FAILED
    (email,) = shop.emails
    assert "may still be billing" in email


@pytest.mark.parametrize("operation", ["DescribeStacks", "DescribeStackEvents", "GetParameter"])
def test_what_cannot_be_read_deletes_nothing(aws, shop, operation):
    aws.refuse(operation, "Throttling")
    with pytest.raises(ClientError):
        shop.look(2 * DAY, expires=DAY)
    assert aws.made("DeleteStack") == []


def test_one_warning_comes_before_each_expiry_and_one_notice_after(shop):
    for minutes in (22 * 60, 23 * 60 + 5, 23 * 60 + 10):
        shop.look(timedelta(minutes=minutes), expires=DAY)
    (warning,) = shop.emails
    assert "sagetext teardown --name shop --region us-east-1 --postpone 4h" in warning
    shop.records.set_time(Record.POSTPONED_UNTIL, shop.start + 28 * HOUR)
    for hours in (25, 27.5, 28, 29, 30):
        shop.look(hours * HOUR, expires=DAY)
    subjects = [email.splitlines()[0].removeprefix("sagetext: shop ") for email in shop.emails]
    assert subjects == ["expires soon", "expires soon", "was torn down"]


def test_an_email_that_cannot_be_sent_holds_nothing_up_and_is_sent_later(aws, shop):
    aws.refuse("Publish")
    assert shop.look(23.5 * HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.look(25 * HOUR, expires=DAY) is Finding.DELETING
    shop.look(26 * HOUR, expires=DAY)
    assert shop.records.last_teardown().outcome is Outcome.STARTED
    aws.restore("Publish")
    shop.look(27 * HOUR, expires=DAY)
    assert shop.records.last_teardown().outcome is Outcome.DONE


def test_an_endpoint_that_is_already_back_brings_no_notice(shop):
    shop.records.set_last_teardown(Teardown(shop.start - HOUR, Reason.IDLE))
    assert shop.look(HOUR, expires=DAY) is Finding.NOT_DUE
    assert shop.records.last_teardown().outcome is Outcome.DONE
    assert shop.emails == []


@pytest.mark.parametrize(
    ("dimensions", "metric"),
    [
        pytest.param(ON_INSTANCES, "Invocations", id="instances and serverless"),
        pytest.param(ON_A_COMPONENT, "Invocations", id="component"),
        pytest.param(ON_A_COMPONENT, "NoCapacityInvocationFailures", id="waking from zero"),
    ],
)
def test_one_request_in_any_hosting_mode_spares_the_endpoint_for_a_while(shop, dimensions, metric):
    shop.count(2 * HOUR, dimensions, metric)
    assert shop.look(2.5 * HOUR, idle=HOUR) is Finding.NOT_DUE
    assert shop.look(3.5 * HOUR, idle=HOUR) is Finding.DELETING
    assert shop.records.last_teardown().reason is Reason.IDLE


def test_zeroes_and_a_neighbours_requests_do_not_count(shop):
    shop.count(2 * HOUR, ON_INSTANCES, value=0)
    shop.count(2 * HOUR, ON_INSTANCES | {"EndpointName": "shop-2-endpoint"})
    assert shop.look(2.5 * HOUR, idle=HOUR) is Finding.DELETING


def test_requests_do_not_put_off_an_expiry(shop):
    shop.count(DAY, ON_INSTANCES)
    assert shop.look(DAY + HOUR / 2, expires=DAY, idle=HOUR) is Finding.DELETING


def test_a_long_idle_time_is_read_by_the_hour(aws, shop):
    shop.count(2 * DAY, ON_INSTANCES)
    assert shop.look(91 * DAY, idle=90 * DAY) is Finding.NOT_DUE
    (request,) = aws.made("GetMetricData")
    assert {query["MetricStat"]["Period"] for query in request["MetricDataQueries"]} == {3600}


def test_the_time_that_an_endpoint_took_to_start_is_not_idle_time(shop):
    shop.record_of("shop-Endpoint").events[-1].timestamp += HOUR / 2
    assert shop.look(1.25 * HOUR, idle=HOUR) is Finding.NOT_DUE


@pytest.mark.parametrize("status", ["Creating", "Updating", "SystemUpdating"])
def test_an_endpoint_that_is_not_in_service_is_not_idle(shop, status):
    shop.endpoint_is(status)
    assert shop.look(DAY, idle=HOUR) is Finding.NOT_DUE


@pytest.mark.parametrize("status", ["OutOfService", "UpdateRollbackFailed"])
def test_a_broken_endpoint_that_nobody_calls_is_idle(shop, status):
    shop.endpoint_is(status)
    assert shop.look(DAY, idle=HOUR) is Finding.DELETING


@pytest.mark.parametrize(
    "reply",
    [
        {"Error": {"Code": "Throttling", "Message": "Rate exceeded"}},
        {"MetricDataResults": []},
        {"MetricDataResults": [{"Id": f"m{n}", "StatusCode": "Forbidden"} for n in range(3)]},
        {"MetricDataResults": [{"Id": "m1", "StatusCode": "Complete", "Values": []}]},
    ],
)
def test_a_metrics_error_is_not_taken_for_quiet_and_does_not_hold_up_an_expiry(aws, shop, reply):
    aws.answer("GetMetricData", lambda _: reply)
    with pytest.raises((ClientError, SagetextError)):
        shop.look(2 * HOUR, expires=DAY, idle=HOUR)
    assert shop.missing == []
    assert shop.look(2 * DAY, expires=DAY, idle=HOUR) is Finding.DELETING


def test_a_request_on_a_later_page_counts(aws, shop):
    empty = [{"Id": f"m{n}", "StatusCode": "PartialData", "Values": []} for n in range(3)]
    first = {"MetricDataResults": empty, "NextToken": "more"}
    second = {"MetricDataResults": [{"Id": "m0", "StatusCode": "Complete", "Values": [2.0]}]}
    aws.answer("GetMetricData", lambda request: second if "NextToken" in request else first)
    assert shop.look(2 * HOUR, idle=HOUR) is Finding.NOT_DUE
