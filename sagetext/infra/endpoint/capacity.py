"""How many instances of which type, and the combinations that SageMaker refuses."""

import math
import re
from dataclasses import dataclass
from functools import cache

import botocore.session

from sagetext.catalog.instances import SERVERLESS, Instance
from sagetext.contract.errors import SagetextError, did_you_mean, suggestion
from sagetext.infra.hosting import Container

SERVERLESS_MEMORY = range(1024, 6145, 1024)
MAX_SERVERLESS_CONCURRENCY = 200
# This AMI's driver supports CUDA up to 13.0. The default on g4dn and g5 stops at 11.4.
GPU_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
_OLDER_THAN_THE_DRIVER = ("p2", "p3")


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """Raises SagetextError, with the reason, for what SageMaker would refuse."""

    instance: Instance
    min_instances: int
    max_instances: int
    target_concurrency: int
    serverless_memory: int
    serverless_concurrency: int
    component_memory: int | None

    def __post_init__(self) -> None:
        if self.instance.serverless:
            self._check_serverless()
        else:
            _check_instance_type(self.instance.name)
            self._check_counts()

    @property
    def scales(self) -> bool:
        return self.min_instances < self.max_instances

    @property
    def scales_instances(self) -> bool:
        """Whether autoscaling sets the variant's instance count, and not a component's copies."""
        return self.scales and not self.scales_to_zero

    @property
    def scales_to_zero(self) -> bool:
        return self.min_instances == 0

    def _check_counts(self) -> None:
        if self.min_instances < 0 or self.max_instances < 1 or self.target_concurrency < 1:
            raise SagetextError(
                "min_instances must be 0 or more, and max_instances and target_concurrency 1 or "
                "more."
            )
        if self.min_instances > self.max_instances:
            raise SagetextError(
                f"min_instances ({self.min_instances}) is above max_instances "
                f"({self.max_instances}). Raise max_instances."
            )
        if self.scales and self.instance.burstable:
            raise SagetextError(
                f"instance_type {self.instance.name} is burstable, and SageMaker does not scale "
                "those. Make min_instances equal max_instances, or use a type such as ml.c6g.large."
            )
        whole = 1024 * (self.instance.memory_gib or math.inf)
        if self.uses_component and (self.component_memory or 0) >= whole:
            raise SagetextError(
                f"{self.instance.name} has {whole} MB, of which the host keeps some, so a copy "
                f"could never reserve {self.component_memory}. Lower component_memory."
            )

    def _check_serverless(self) -> None:
        if (self.min_instances, self.max_instances) not in ((1, 1), (0, 1)):
            raise SagetextError(
                "A serverless endpoint has no instances to count. Leave min_instances and "
                "max_instances at 1, and set serverless_concurrency."
            )
        if self.serverless_memory not in SERVERLESS_MEMORY:
            raise SagetextError(
                f"SageMaker refuses a serverless_memory of {self.serverless_memory} MB. "
                f"Choose from: {', '.join(map(str, SERVERLESS_MEMORY))}."
            )
        if not 1 <= self.serverless_concurrency <= MAX_SERVERLESS_CONCURRENCY:
            raise SagetextError(
                f"SageMaker refuses a serverless_concurrency of {self.serverless_concurrency}. "
                f"Use 1 to {MAX_SERVERLESS_CONCURRENCY}."
            )

    @property
    def uses_component(self) -> bool:
        """Only an inference component lets a real-time endpoint go down to no instance."""
        return self.scales_to_zero and not self.instance.serverless

    def check_can_host(self, container: Container, *, rollback: bool, in_vpc: bool) -> None:
        serverless, packaged = self.instance.serverless, container.model_package is not None
        built_for = container.built_for or self.instance
        refusals = (
            (
                built_for.graviton != self.instance.graviton
                or (self.instance.gpus and not built_for.gpus),
                f"The image was built for {built_for.name}, and cannot start on "
                f"{self.instance.name}. Give the ModelImage the same instance_type.",
            ),
            (
                serverless and packaged,
                "SageMaker does not run a model package serverless. Set instance_type to an "
                "instance, such as ml.m5.2xlarge.",
            ),
            (
                serverless and in_vpc,
                "A serverless endpoint cannot join a VPC. Leave out vpc, or set instance_type to "
                "an instance.",
            ),
            (
                container.data_is_prefix and (serverless or packaged),
                "Serverless endpoints and model packages cannot mount a prefix. Give model_data "
                "as one .tar.gz.",
            ),
            (
                packaged and not container.network_isolation,
                "A model package runs only with network isolation. Leave network_isolation on.",
            ),
            (
                packaged and self.uses_component,
                "min_instances = 0 needs an inference component, which takes an image and not a "
                "model package. Set min_instances to 1.",
            ),
            (
                rollback and (serverless or packaged or self.instance.family == "inf1"),
                "SageMaker has no blue/green rollback for serverless endpoints, model packages or "
                "Inf1. Turn rollback_on_alarm off.",
            ),
            (
                rollback and self.uses_component,
                "With min_instances = 0 a new model replaces a component, which blue/green "
                "rollback does not watch. Turn rollback_on_alarm off, or set min_instances to 1.",
            ),
        )
        for applies, reason in refusals:
            if applies:
                raise SagetextError(reason)

    def ami_version(self, container: Container, chosen: str | None) -> str | None:
        """The machine image, which decides the GPU driver. None leaves it to SageMaker."""
        if chosen:
            if chosen not in (known := _choices("ProductionVariantInferenceAmiVersion")):
                raise SagetextError(
                    f"SageMaker has no inference_ami_version {chosen!r}. "
                    f"{did_you_mean(chosen, known)} For a newer one, upgrade boto3."
                )
            if self.instance.serverless or ("-gpu-" in chosen and not self.instance.gpus):
                raise SagetextError(
                    f"{self.instance.name} has no GPU, so leave out inference_ami_version."
                )
            return chosen
        # A package's seller tested it on the default driver.
        if not self.instance.gpus or container.model_package:
            return None
        if self.instance.family in _OLDER_THAN_THE_DRIVER:
            raise SagetextError(
                f"The GPU of instance_type {self.instance.name} is too old for CUDA 13. Use a "
                "type such as ml.g4dn.xlarge."
            )
        return GPU_AMI


def hosting_types() -> tuple[str, ...]:
    return _choices("ProductionVariantInstanceType")


@cache
def _choices(shape: str) -> tuple[str, ...]:
    """Every value that the installed botocore knows. No AWS call is made."""
    model = botocore.session.Session().get_service_model("sagemaker")
    return tuple(model.shape_for(shape).metadata["enum"])


def _check_instance_type(name: str) -> None:
    if name in hosting_types():
        return
    # ml.t3 is what notebooks run on, so it is the commonest mistake.
    meant = re.sub(r"^(ml\.)?", "ml.", name).replace("ml.t3.", "ml.t2.")
    nearest = suggestion(meant, (*hosting_types(), SERVERLESS))
    fix = f"Did you mean {nearest!r}?" if nearest else "Use one such as ml.m5.large."
    raise SagetextError(
        f"SageMaker does not host on instance_type {name!r}. {fix} For a newer type, upgrade boto3."
    )
