"""What a company account demands, and the alarms."""

import json

import pytest

from tests.fixtures.synthesis import flatten
from tests.infra.matrix import COMPANY, KEY_ARN, PATIENT, SERVERLESS
from tests.infra.policies import Role


@pytest.fixture
def company(synthesize):
    return synthesize(**COMPANY)


def in_every_stack(synthesis, kind):
    found = [one for template in synthesis.templates.values() for one in template.all(kind)]
    assert found
    return found


def test_prod_has_its_own_stacks_and_they_are_protected(company):
    assert all(name.startswith("demo-gpt2-prod-") for name in company.artifacts)
    assert all(a["properties"]["terminationProtection"] for a in company.artifacts.values())
    assert company["Teardown"].output("ExpiresAfter") == "never"
    assert company.warnings == []


def test_two_environments_share_no_name(company, synthesize):
    def names(synthesis):
        keys = ("LogGroupName", "RepositoryName", "DashboardName", "AlarmName", "EndpointName")
        keys += ("Name", "RoleName", "FunctionName", "TopicName", "UsagePlanName")
        return {
            flatten(value)
            for template in synthesis.templates.values()
            for resource in template["Resources"].values()
            for key, value in resource.get("Properties", {}).items()
            if key in keys
            and not (isinstance(value, dict) and value.keys() & {"Ref", "Fn::GetAtt"})
        }

    assert len(names(company)) > 5
    assert names(company) & names(synthesize()) == set()


def test_every_role_is_inside_the_boundary(company):
    for role in in_every_stack(company, "IAM::Role"):
        assert flatten(role["PermissionsBoundary"]).endswith(":policy/company-boundary")


def test_the_key_covers_logs_images_and_volumes(company):
    assert {group["KmsKeyId"] for group in in_every_stack(company, "Logs::LogGroup")} == {KEY_ARN}
    assert company["Image"].one("ECR::Repository")["EncryptionConfiguration"]["KmsKey"] == KEY_ARN
    assert company["Endpoint"].one("SageMaker::EndpointConfig")["KmsKeyId"] == KEY_ARN
    assert company["Endpoint"].one("Custom::SagetextLogRetention")["KeyArn"] == KEY_ARN


def test_every_role_may_use_the_key_of_the_logs_that_it_writes(company):
    for template in company.templates.values():
        for name in template.resources("IAM::Role"):
            role = Role(template, name)
            for action in ("kms:Encrypt", "kms:Decrypt", "kms:GenerateDataKey"):
                assert role.may(action, KEY_ARN), (name, action)


def test_logs_are_kept_for_as_long_as_asked(company):
    assert {group["RetentionInDays"] for group in in_every_stack(company, "Logs::LogGroup")} == {90}
    assert company["Endpoint"].one("Custom::SagetextLogRetention")["Days"] == 90


def test_tags_are_on_the_stacks_and_on_what_bills(company):
    tags = {"team": "search", "sagetext:deployment": "demo-gpt2-prod"}
    assert all(stack["properties"]["tags"] == tags for stack in company.artifacts.values())
    for kind in ("SageMaker::Endpoint", "Lambda::Function", "ECR::Repository", "ApiGateway::Stage"):
        for resource in in_every_stack(company, kind):
            assert {tag["Key"]: tag["Value"] for tag in resource["Tags"]} == tags


def test_access_logs_wait_for_the_logging_role_and_hold_no_key(company):
    (stage,) = company["Api"].resources("ApiGateway::Stage").values()
    (account,) = company["Api"].resources("ApiGateway::Account")
    assert account in stage["DependsOn"]
    fields = json.loads(stage["Properties"]["AccessLogSetting"]["Format"]).values()
    assert "$context.requestId" in fields
    assert not {"$context.identity.apiKey", "$context.path"} & set(fields)


def test_alarms_tell_the_topic_that_the_teardown_stack_makes(company):
    topic = company["Teardown"].one("SNS::Topic")["TopicName"]
    for alarm in in_every_stack(company, "CloudWatch::Alarm"):
        if "-rollback" not in flatten(alarm.get("AlarmName", "")):
            assert [flatten(arn).rpartition(":")[2] for arn in alarm["AlarmActions"]] == [topic]


def test_alarms_watch_errors_latency_and_throttles(synthesize):
    alarms = synthesize(**PATIENT)["Api"].all("CloudWatch::Alarm")
    assert sorted((alarm["MetricName"], alarm["Threshold"]) for alarm in alarms) == [
        ("5XXError", 5),
        ("Latency", 96_000),
        ("Throttled", 5),
        ("Throttles", 5),
        ("Throttles", 5),
    ]


def test_monitoring_can_be_left_out(synthesize):
    text = json.dumps(synthesize(**SERVERLESS).templates)
    assert "AWS::CloudWatch::" not in text
    assert "MetricFilter" not in text
