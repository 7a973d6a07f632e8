"""What AWS would refuse, or cut short, is refused at synthesis with the reason."""

import pytest
from aws_cdk import Duration, Stack
from aws_cdk import aws_ec2 as ec2

from sagetext.contract.errors import SagetextError
from sagetext.infra.library import Container, EndpointTarget, Key, ModelImage, TextApi, TextEndpoint

IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/models/writer:1"
PACKAGE = "arn:aws:sagemaker:us-east-1:123456789012:model-package/writer"
SERVERLESS = {"instance_type": "serverless"}
TO_ZERO = {"instance_type": "ml.m5.large", "min_instances": 0}
ROLLBACK = {"rollback_on_alarm": True}
OLD_AMI = {"inference_ami_version": "al2-ami-sagemaker-inference-gpu-2"}


@pytest.fixture
def stack(new_app):
    return Stack(new_app(), "Test", env={"region": "us-east-1"})


def endpoint(stack, container=None, **props):
    container = container or Container(image_uri=IMAGE)
    return TextEndpoint(stack, "Endpoint", **{"name": "writer"} | props, container=container)


@pytest.mark.parametrize(
    ("props", "reason"),
    [
        ({"name": "Writer"}, "lower-case"),
        ({"instance_type": "ml.t3.medium"}, "Did you mean 'ml.t2.medium'"),
        ({"instance_type": "ml.m5.larg"}, "Did you mean 'ml.m5.large'"),
        ({"instance_type": "ml.p3.2xlarge"}, "too old for CUDA 13"),
        ({"max_instances": 2}, "burstable"),
        ({"min_instances": 0}, "burstable"),
        ({"min_instances": 3}, r"min_instances \(3\) is above max_instances \(1\)"),
        ({"max_instances": 0}, "1 or more"),
        (OLD_AMI, "has no GPU"),
        (
            {"inference_ami_version": "al2-ami-sagemaker-gpu-2"},
            "Did you mean 'al2-ami-sagemaker-inf",
        ),
        (SERVERLESS | OLD_AMI, "has no GPU"),
        (SERVERLESS | {"max_instances": 2}, "set serverless_concurrency"),
        (SERVERLESS | {"serverless_memory": 3000}, "1024, 2048, 3072, 4096, 5120, 6144"),
        (SERVERLESS | {"serverless_concurrency": 201}, "Use 1 to 200"),
        (SERVERLESS | ROLLBACK, "no blue/green"),
        ({"instance_type": "ml.inf1.xlarge"} | ROLLBACK, "no blue/green"),
        (TO_ZERO | ROLLBACK, "does not watch"),
        (TO_ZERO | {"component_memory": 8192}, "has 8192 MB"),
    ],
)
def test_capacity(stack, props, reason):
    with pytest.raises(SagetextError, match=reason):
        endpoint(stack, **props)


@pytest.mark.parametrize(
    ("container", "props", "reason"),
    [
        ({}, {}, "either image_uri or model_package"),
        ({"model_package": PACKAGE}, SERVERLESS, "does not run a model package serverless"),
        ({"model_package": PACKAGE}, TO_ZERO, "needs an inference component"),
        ({"model_package": PACKAGE}, ROLLBACK, "no blue/green"),
        ({"model_package": PACKAGE, "network_isolation": False}, {}, "only with network isolation"),
        ({"model_package": PACKAGE, "model_data": "s3://b/m/"}, {}, "cannot mount a prefix"),
        ({"image_uri": IMAGE, "model_data": "s3://b/m/"}, SERVERLESS, "cannot mount a prefix"),
        ({"image_uri": IMAGE, "model_data": "s3://b/m.zip"}, {}, "cannot mount 's3://b/m.zip'"),
        ({"image_uri": "python:3.12"}, {}, "pulls only from ECR"),
        ({"image_uri": IMAGE.replace("us-east-1", "eu-west-1")}, {}, "The image is in eu-west-1"),
        ({"image_uri": IMAGE, "environment": {"A-B": ""}}, {}, "variable name 'A-B'"),
        ({"image_uri": IMAGE, "environment": {"A": "é" * 513}}, {}, "1026 bytes"),
        (
            {"image_uri": IMAGE, "environment": {f"A{n}": "" for n in range(101)}},
            {},
            "100 variables",
        ),
        ({"image_uri": IMAGE, "startup_timeout": Duration.hours(2)}, {}, "1 to 60 minutes"),
    ],
)
def test_containers(stack, container, props, reason):
    with pytest.raises(SagetextError, match=reason):
        endpoint(stack, Container(**container), **props)


@pytest.mark.parametrize("instance_type", ["ml.c6g.large", "ml.g5.xlarge"])
def test_an_image_for_another_platform(stack, instance_type):
    container = Container.from_image(ModelImage(stack, "Image", name="writer", model="gpt2"))
    with pytest.raises(SagetextError, match=f"cannot start on {instance_type}"):
        endpoint(stack, container, instance_type=instance_type)


@pytest.mark.parametrize(
    ("zones", "props", "reason"),
    [(2, SERVERLESS, "cannot join a VPC"), (1, {}, "two availability zones")],
)
def test_networks(stack, zones, props, reason):
    vpc = ec2.Vpc(stack, "Vpc", max_azs=zones)
    with pytest.raises(SagetextError, match=reason):
        endpoint(stack, vpc=vpc, **props)


@pytest.mark.parametrize(
    ("streams", "props", "reason"),
    [
        (True, {"timeout": Duration.seconds(301)}, "Use 3s to 300s"),
        (True, {"timeout": Duration.seconds(2)}, "Use 3s to 300s"),
        (True, {"timeout": Duration.seconds(30), "streaming": False}, "ends a request at 29s"),
        (False, {"timeout": Duration.seconds(61)}, "ends an unstreamed call at 60s"),
        (False, {"streaming": True}, "cannot stream"),
        (True, {"auth": "Key"}, "Did you mean 'key'"),
        (True, {"stage": "a b"}, "stage 'a b' will not do"),
        (True, {"resource": "ping"}, "/ping is already taken"),
        (True, {"cors_origins": ["https://a.example'"]}, "cors_origins holds"),
        (True, {"keys": {}}, "nobody could call"),
        (True, {"keys": {"a-1": Key(), "a1": Key()}}, "too alike"),
        (True, {"keys": {"website": Key(rate=11)}}, "Raise rate_limit"),
    ],
)
def test_apis(stack, streams, props, reason):
    target = EndpointTarget(endpoint_name="theirs", streams=streams)
    with pytest.raises(SagetextError, match=reason):
        TextApi(stack, "Api", name="writer", endpoint=target, **props)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (SERVERLESS | {"timeout": 61}, "ends an unstreamed call at 60s"),
        ({"existing_endpoint": "theirs", "backend": "triton", "timeout": 61}, "at 60s"),
        (
            {"existing_endpoint": "theirs", "region": "cn-north-1", "timeout": 30},
            "web_adapter_layer",
        ),
        ({"existing_endpoint": "theirs", "region": "me-south-1", "timeout": 30}, "web_adapter_la"),
        ({"kms_key": "arn:aws:kms:eu-west-1:123456789012:key/1"}, "'kms_key' is in eu-west-1"),
    ],
)
def test_settings(synthesize, settings, reason):
    with pytest.raises(SagetextError, match=reason):
        synthesize(**settings)


@pytest.mark.parametrize(
    ("region", "props", "reason", "fix"),
    [
        ("eu-north-1", {}, "does not offer ml.t2", {"instance_type": "ml.m5.large"}),
        (
            "eu-west-3",
            {"instance_type": "ml.m4.2xlarge"},
            "ml.m4",
            {"instance_type": "ml.m5.2xlarge"},
        ),
        ("us-west-1", TO_ZERO, "inference components", {"min_instances": 1}),
    ],
)
def test_what_a_region_lacks_is_refused_and_both_ways_out_work(new_app, region, props, reason, fix):
    def make(props, context=None):
        container = Container(image_uri=IMAGE.replace("us-east-1", region))
        endpoint(Stack(new_app(context), "Test", env={"region": region}), container, **props)

    with pytest.raises(SagetextError, match=reason):
        make(props)
    make(props | fix)
    make(props, {"sagetext:skip-region-check": "true"})
