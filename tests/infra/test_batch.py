"""The role and the bucket of Batch Transform jobs."""

from fnmatch import fnmatchcase

import pytest

from sagetext.lifecycle.batch_names import batch_pattern, is_job_of, new_job_name
from tests.fixtures.synthesis import flatten, listed


def test_the_bucket_is_private_and_empties_itself(synthesize):
    image = synthesize()["Image"]
    bucket = image.one("S3::Bucket")
    assert all(bucket["PublicAccessBlockConfiguration"].values())
    assert [rule["ExpirationInDays"] for rule in bucket["LifecycleConfiguration"]["Rules"]] == [30]
    (statement,) = image.one("S3::BucketPolicy")["PolicyDocument"]["Statement"]
    assert statement["Condition"] == {"Bool": {"aws:SecureTransport": "false"}}


def test_the_role_reads_only_inputs_and_writes_only_outputs(synthesize):
    policies = synthesize()["Image"].resources("IAM::Policy")
    (policy,) = (one for name, one in policies.items() if name.startswith("BatchRole"))
    granted = {
        action: flatten(statement["Resource"])
        for statement in policy["Properties"]["PolicyDocument"]["Statement"]
        for action in listed(statement["Action"])
        if action.endswith("Object")
    }
    assert {action: arn.split("/", 1)[1] for action, arn in granted.items()} == {
        "s3:GetObject": "input/*",
        "s3:PutObject": "output/*",
    }


@pytest.mark.parametrize(
    ("instance_type", "platform"),
    [("ml.t2.medium", "x86"), ("ml.c6g.large", "graviton"), ("ml.g5.xlarge", "gpu")],
)
def test_the_stack_says_what_its_image_runs_on(synthesize, instance_type, platform):
    outputs = synthesize(instance_type=instance_type)["Image"]["Outputs"]
    assert outputs["BatchPlatform"]["Value"] == platform


def test_a_jobs_name_fits_sagemaker_and_belongs_to_one_deployment():
    assert len(new_job_name("a" * 40)) <= 63
    ours, neighbours = new_job_name("shop"), new_job_name("shop-batch-2")
    assert is_job_of("shop", ours) and fnmatchcase(ours, batch_pattern("shop"))
    assert not is_job_of("shop", neighbours) and not fnmatchcase(neighbours, batch_pattern("shop"))
