"""What the settings tell vLLM and its proxy, in a deployment and on this machine alike."""

from typing import Any

from sagetext.contract.backends import VLLM_SETTINGS
from sagetext.contract.limits import MAX_STOP_STRINGS
from sagetext.contract.variables import ProxyVariable
from sagetext.settings.model import Settings
from sagetext.settings.values import template_json

APPLIED_BY_THE_PROXY = {"persona", "saved_defaults", "max_prompt_tokens", "max_new_tokens"}
# A transcript's two labels come on top of a request's own stop strings.
SERVER_VARIABLES = {"VLLM_MAX_STOP_STRINGS": str(MAX_STOP_STRINGS + 2)}


def server_flags(settings: Settings) -> dict[str, Any]:
    """Those that follow from neither the model's files nor the GPUs."""
    return {
        # The proxy applies the saved defaults, beneath `[generation]` and above a route's own.
        "generation-config": "vllm",
        # By default it will not start unless the KV cache holds the model's whole context.
        "max-model-len": "auto",
        # So that a reply's usage says how much of its prompt was cached.
        "enable-prompt-tokens-details": True,
        **({"max-num-seqs": settings.max_batch_size} if settings.max_batch_size else {}),
    }


def proxy_variables(settings: Settings, *, hosted: bool) -> dict[str, str]:
    """`hosted` says that sagetext started the server, which therefore has one model."""
    stated = settings.model_dump(include=APPLIED_BY_THE_PROXY, exclude_defaults=True)
    variables = {VLLM_SETTINGS: template_json(stated | {"hosted": hosted}, sort_keys=True)}
    if settings.generation.stated:
        variables[ProxyVariable.GENERATION.value] = settings.generation.as_variable()
    return variables
