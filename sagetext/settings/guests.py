"""What a guest may state, and what it takes from its host.

A guest is a model that runs on the endpoint of another, which is its host.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from sagetext.catalog.backends import capabilities
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError
from sagetext.contract.tasks import TASKS
from sagetext.models.sources.adapters import adapters_prefix, in_folder, listing_key, under_prefix
from sagetext.settings.cdk_context import CONTEXT_FILE
from sagetext.settings.hosted_model import ModelSettings

if TYPE_CHECKING:
    from sagetext.settings.model import Settings

_T = TypeVar("_T")
MAX_GUESTS = 1000
# An adapter shares its host's engine, so only a whole model has these for itself.
ENGINE_KEYS = ("precision", "max_batch_size", "max_queue", "max_prompt_tokens", "max_new_tokens")
# A guest inherits these only from a host that has the same task.
TASK_KEYS = frozenset({"persona", "generation", *ENGINE_KEYS} - {"precision"})
# Every other key describes an endpoint, an image or a whole server process.
GUEST_KEYS = frozenset(
    {
        "endpoint",
        "traffic",
        "model",
        "base_model",
        "task",
        "precision",
        "saved_defaults",
        *TASK_KEYS,
    }
)
_GENERATION_KEYS = ("persona", "generation", "saved_defaults", "max_new_tokens")


def refuse_endpoint_keys(name: str, own: ModelSettings, task: str) -> None:
    host = "at the top level" if own.endpoint == MAIN_MODEL else f"in [models.{own.endpoint}]"
    for key in sorted(own.model_fields_set - GUEST_KEYS):
        raise ValueError(
            f"models.{name}.{key} belongs to an endpoint, and {name} runs on that of "
            f"{own.endpoint}. Set it {host}, or leave out endpoint."
        )
    for key in () if TASKS[task].generates else _GENERATION_KEYS:
        if key in own.model_fields_set:
            raise ValueError(f'models.{name}.{key} means nothing to task = "{task}". Leave it out.')


def why_no_guests(host: "Settings") -> str | None:
    """The setting that keeps this model's endpoint from running others."""
    obstacles = {
        "existing_endpoint": host.existing_endpoint,
        f'backend = "{host.backend}"': not capabilities(host.backend).own_server
        and host.backend != "vllm",
        "an image that is already built": host.prebuilt,
        'image = "docker"': host.image == "docker",
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


@dataclass
class Once(Generic[_T]):
    """Found when it is first needed, so that a teardown works after the adapters have gone.

    Equal settings stay equal, whether or not it has been found.
    """

    found: _T | None = field(default=None, compare=False, repr=False)


def list_adapters(settings: "Settings", setting: str) -> dict[str, str]:
    prefix = adapters_prefix(setting)
    if prefix is None:
        return in_folder(settings.path(setting).expanduser())
    pins = settings.recorded.get(listing_key(prefix))
    if not (isinstance(pins, dict) and all(isinstance(pin, str) for pin in pins.values())):
        raise SagetextError(
            f"adapters: {CONTEXT_FILE} does not say what {prefix} holds. Run `sagetext deploy`, "
            "which records it."
        )
    return under_prefix(prefix, pins)
