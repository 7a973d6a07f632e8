"""What each backend can do. Code asks for a capability here instead of comparing names."""

from dataclasses import dataclass

from sagetext.contract.errors import SagetextError, did_you_mean


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    own_server: bool = False
    """It runs sagetext's server, in an image that the deployment keeps in its own repository."""
    own_engine: bool = False
    """It runs sagetext's engine on a prepared model, inside our server or another."""
    keeps_checkpoints: bool = False
    """Its versions are checkpoints, in the deployment's bucket or on the Hub, and not images."""
    streams: bool = False
    """It can stream. Without that, SageMaker ends a request after 60 seconds."""
    includes_weights: bool = False
    """The weights come with a model package, so there is no model to fetch, pin or build."""
    loads_from_hub: bool = False
    """Each instance downloads a public Hub model itself, so nothing is built for one."""
    splits_across_gpus: bool = False
    """It uses tensor parallelism, so a model need not fit on one GPU."""
    takes_model_repository: bool = False
    """`model` may be a Triton model repository, whose inputs only its owner knows."""
    own_settings: tuple[str, ...] = ()
    """The settings that no other backend reads."""
    gpu_fault: str | None = None
    """Why its default image cannot serve on a GPU."""
    hides_faults: bool = False
    """Its server answers 400 to its own faults, so SageMaker counts no 5xx."""


BACKENDS = {
    "sagetext": Capabilities(own_server=True, own_engine=True, streams=True),
    "marketplace": Capabilities(includes_weights=True, own_settings=("model_package",)),
    "huggingface": Capabilities(
        loads_from_hub=True,
        gpu_fault=(
            "AWS's Hugging Face image for GPUs is reported to pass its health check while it "
            "cannot import torch"
        ),
        hides_faults=True,
    ),
    "torchserve": Capabilities(own_engine=True),
    "triton": Capabilities(
        own_engine=True,
        takes_model_repository=True,
        own_settings=("triton_model",),
    ),
    "vllm": Capabilities(
        keeps_checkpoints=True,
        streams=True,
        loads_from_hub=True,
        splits_across_gpus=True,
    ),
}


def capabilities(backend: str) -> Capabilities:
    if backend not in BACKENDS:
        raise SagetextError(f"There is no backend {backend!r}. {did_you_mean(backend, BACKENDS)}")
    return BACKENDS[backend]
