"""Updates keep the URL, the keys and the live image. tests/system tries every setting."""

import copy

import pytest

from tests.infra.matrix import BACKENDS
from tests.infra.updates import released_templates, update_faults


def test_a_released_deployment_upgrades_in_place(synthesize):
    # The released role has its grants in one policy, whose replacement repeats them.
    moved = ["Policy stops letting the live endpoint start an instance"]
    released, current = released_templates(), synthesize().templates
    assert update_faults(released, current) == moved
    stack = "demo-gpt2-Endpoint"
    assert released[stack].allowed("ecr:BatchGetImage") == current[stack].allowed(
        "ecr:BatchGetImage"
    )


@pytest.mark.parametrize("backend", ["huggingface", "triton", "vllm"])
def test_another_backend_keeps_what_the_live_endpoint_runs(synthesize, backend):
    assert update_faults(synthesize().templates, synthesize(**BACKENDS[backend]).templates) == []


def renamed(template, name):
    template["Resources"][f"New{name}"] = template["Resources"].pop(name)


def changed(**properties):
    return lambda template, name: template["Resources"][name]["Properties"].update(properties)


@pytest.mark.parametrize(
    ("stack", "kind", "edit", "fault"),
    [
        ("Api", "ApiGateway::RestApi", renamed, "RestApi is deleted"),
        ("Api", "ApiGateway::ApiKey", changed(Name="new"), "ApiKey is replaced"),
        ("Api", "ApiGateway::Resource", renamed, "Resource would exist twice"),
        ("Api", "ApiGateway::Method", renamed, "Method would exist twice"),
        ("Image", "ECR::Repository", lambda t, n: t["Resources"].pop(n), "Repository is deleted"),
        (
            "Endpoint",
            "SageMaker::Endpoint",
            changed(RetainAllVariantProperties=True),
            "Endpoint is updated with the config that it has",
        ),
    ],
)
def test_the_check_of_updates_can_fail(synthesize, stack, kind, edit, fault):
    before = synthesize().templates
    after = copy.deepcopy(before)
    template = after[f"demo-gpt2-{stack}"]
    edit(template, next(iter(template.resources(kind))))
    assert fault in update_faults(before, after)
