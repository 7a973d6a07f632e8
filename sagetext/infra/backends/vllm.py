"""AWS's vLLM image, with the model split across all of the instance's GPUs."""

import json
from collections.abc import Mapping
from typing import Any

from aws_cdk import Duration

from sagetext.catalog.vllm import check_vllm_image
from sagetext.contract.errors import SagetextError
from sagetext.contract.vllm import FLAGS_FILE, MOUNT
from sagetext.export.artifact import refuse_encoder_decoder
from sagetext.infra.backends.artifact import kept_artifact, vllm_artifact
from sagetext.infra.backends.base import StackMaker, WeightsBackend
from sagetext.infra.backends.images import ManagedImage
from sagetext.infra.hosting import Container
from sagetext.lifecycle.versions import VLLM_HUB, Origin
from sagetext.models.config import read_config
from sagetext.models.fingerprint import fingerprint
from sagetext.models.generation_config import SavedDefaults
from sagetext.models.sources.address import HubSource, parse_hub_id
from sagetext.models.sources.pins import needs_pin
from sagetext.models.vllm_flags import model_flags
from sagetext.settings import Settings
from sagetext.settings.deployable import check_architecture
from sagetext.settings.hosted_model import ENGINE_SETTINGS
from sagetext.settings.rollback import Rollback
from sagetext.settings.vllm import (
    APPLIED_BY_THE_PROXY,
    SERVER_VARIABLES,
    proxy_variables,
    server_flags,
)
from sagetext.settings.workload import check_known_fit, known_model
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.vllm import plan_vllm_for

Flags = dict[str, Any]


class Vllm(WeightsBackend):
    name = "vllm"
    unread = ENGINE_SETTINGS - {"max_batch_size", *APPLIED_BY_THE_PROXY} | {"task"}
    # The Amazon Linux build: the only one that is patched, and that takes a route.
    image = ManagedImage(
        framework="vllm-server", release=("2.6",), cpu=None, gpu="vllm:server-sagemaker-cuda-v2.6"
    )

    def _container(self, settings: Settings, build_stack: StackMaker) -> Container:
        if not settings.instance.gpus:
            raise SagetextError(
                f"instance_type: the vllm backend needs a GPU, and {settings.instance_type} has "
                'none. Use a type such as "ml.g5.xlarge".'
            )
        if settings.precision == "small":
            raise SagetextError(
                'precision: "small" is for a CPU. Set it to "fast", and for 4-bit weights on a '
                "GPU name an AWQ or a GPTQ checkpoint as the model."
            )
        image_uri = self.image.uri(settings)
        check_vllm_image(image_uri)
        model_data, own_flags = self._model(settings, build_stack)
        flags = {
            "tensor-parallel-size": settings.instance.gpus,
            **server_flags(settings),
            **own_flags,
        }
        return Container(
            image_uri=image_uri,
            environment=_variables(flags) | SERVER_VARIABLES,
            model_data=model_data,
            network_isolation=model_data is not None,
            startup_timeout=Duration.minutes(30),
        )

    def _model(self, settings: Settings, build_stack: StackMaker) -> tuple[str | None, Flags]:
        """The artifact's address, unless vLLM reads the Hub, and the flags that name the model."""
        rollback = Rollback.of(settings)
        in_artifact = {"model": MOUNT, "config": f"{MOUNT}/{FLAGS_FILE}"}
        if rollback and rollback.platform != VLLM_HUB:
            return kept_artifact(build_stack(), settings, rollback.tag), in_artifact
        if hub := self.hub_source(settings):
            flags = _hub_flags(hub, settings)
            # A version is named by its commit, so the endpoint's template shows which is live.
            if not needs_pin(hub):
                origin = Origin(str(hub), platform=VLLM_HUB)
                kept_artifact(build_stack(), settings, str(hub.revision)[:32], origin)
            return None, flags
        files = self.checked_files(settings)
        if (model := known_model(settings)) and model.config:
            in_artifact |= _planned(model, settings)
        else:
            check_known_fit(settings)
        weights = fingerprint(files) if files else ""
        return vllm_artifact(build_stack(), settings, weights), in_artifact

    def hub_source(self, settings: Settings) -> HubSource | None:
        if rollback := Rollback.of(settings):
            return parse_hub_id(rollback.source) if rollback.platform == VLLM_HUB else None
        # Adapters reach the endpoint in an artifact, and their host goes with them.
        return None if settings.guests else super().hub_source(settings)

    def proxy_environment(self, settings: Settings) -> dict[str, str]:
        return proxy_variables(settings, hosted=not settings.existing_endpoint)


def _hub_flags(source: HubSource, settings: Settings) -> Flags:
    """No build looks at this model, so synthesis reads all of it but the weights."""
    from sagetext.models.sources.hub import download_description

    if source.variant:
        raise SagetextError(
            "model: the vllm backend reads no GGUF file. Name an AWQ, GPTQ, FP8 or 16-bit "
            "checkpoint, or use the sagetext backend."
        )
    folder = download_description(source)
    config = read_config(folder)
    refuse_encoder_decoder(config)
    # A deploy records the Hub's count of the parameters, which is exact.
    known = None if Rollback.of(settings) else known_model(settings)
    planned = _planned(known if known and known.config == config else Dimensions(config), settings)
    settings.notes_on_defaults(SavedDefaults.read(folder))
    revisions = dict.fromkeys(("revision", "tokenizer-revision"), source.revision)
    named = {"model": source.repository, **revisions}
    return named | planned | model_flags(folder, settings.served_name)


def _planned(model: Dimensions, settings: Settings) -> Flags:
    """Refuses a model that vLLM cannot load, or that the GPUs cannot hold."""
    check_architecture(settings, model.config)
    plan = plan_vllm_for(model, settings.hosting, settings.precision, settings)
    return {"dtype": plan.dtype, "tensor-parallel-size": plan.tensor_parallel_size}


def _variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """The image reads true as a bare flag, and a JSON array as several arguments."""
    return {
        f"SM_VLLM_{flag.upper().replace('-', '_')}": (
            value if isinstance(value, str) else json.dumps(value)
        )
        for flag, value in flags.items()
        if value
    }
