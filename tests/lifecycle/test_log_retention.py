"""The custom resource that sets the retention of SageMaker's log groups."""

import pytest

from sagetext.lifecycle import log_retention

GROUP = "/aws/sagemaker/Endpoints/shop-endpoint"


@pytest.fixture
def ask(aws, monkeypatch):
    """Gives the failure that CloudFormation is told of, and the seconds that it waited."""

    def request(kind="Create", **properties):
        failures, pauses = [], []
        monkeypatch.setattr(log_retention, "respond", lambda _, failure: failures.append(failure))
        properties |= {"LogGroupNames": [GROUP], "Days": "14"}
        event = {"RequestType": kind, "ResourceProperties": properties}
        log_retention.handle_request(aws.client("logs"), event, pauses.append)
        (failure,) = failures
        return failure, sum(pauses)

    return request


def test_a_new_role_that_is_refused_for_a_while_is_waited_for(aws, ask):
    aws.refuse("CreateLogGroup", "AccessDeniedException", times=6)
    assert ask() == (None, 30)
    (group,) = aws.client("logs").describe_log_groups()["logGroups"]
    assert (group["logGroupName"], group["retentionInDays"]) == (GROUP, 14)


def test_a_lasting_refusal_is_reported_before_the_function_times_out(aws, ask):
    aws.refuse("PutRetentionPolicy", "AccessDeniedException", "An SCP forbids it")
    failure, waited = ask()
    assert "An SCP forbids it" in failure and waited == 60


def test_deleting_leaves_the_logs_and_waits_only_where_asked(aws, ask):
    assert ask("Delete") == (None, 0)
    assert ask("Delete", DeleteAfterSeconds="300") == (None, 300)
    assert aws.calls == []
