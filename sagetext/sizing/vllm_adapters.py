"""The LoRA adapters that vLLM can serve as peft would, and the flags that make room for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.contract.vllm import Profile
from sagetext.models import layout
from sagetext.models.generation_config import GENERATION_CONFIG, SavedDefaults
from sagetext.models.lora.adapter import Adapter
from sagetext.models.tokenizing.tokenizer import chat_template, read_tokenizer, special_tokens
from sagetext.sizing.adapters import OWN_ENDPOINT, check_finite, fitting_updates, projections
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.memory import Limits, context_range
from sagetext.sizing.sharing import naming_the_guest
from sagetext.sizing.vllm import VllmPlan

# Those whose layers we can check an adapter against, and for which vLLM has LoRA layers.
FAMILIES = ("gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3")
# The values that `--max-lora-rank` takes.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The most adapters in one batch. Each has a place on the GPU, used or not.
_MOST_SLOTS = 32
# Those places take at most this share of what the KV cache could have had.
_SLOTS_SHARE = 0.1


def check_host(model: Dimensions, dtype: str) -> None:
    if (family := model.config.get("model_type")) not in FAMILIES:
        raise SagetextError(
            f"The vllm backend serves adapters only of {', '.join(FAMILIES)}, and the model is a "
            f'{family}. Set backend = "sagetext".'
        )
    if dtype == "float32":
        raise SagetextError(
            'vLLM\'s kernels for adapters take only 16-bit numbers. Set precision = "fast" on a '
            'type newer than ml.g4dn, or set backend = "sagetext".'
        )


def checked_rank(adapter: Adapter, model: Dimensions, host: Path | None) -> int:
    """Refuses what vLLM would ignore. `host` holds the host's small files, where they are here."""
    updates = fitting_updates(adapter, model.config)
    check_finite(adapter, updates)
    for option in ("rank_pattern", "alpha_pattern", "modules_to_save", "bias"):
        if adapter.config.get(option) not in (None, "none", {}, []):
            raise SagetextError(f'vLLM cannot apply its {option}. Set backend = "sagetext".')
    if adapter.weights.suffix != ".safetensors":
        raise SagetextError("Its weights are a pickle. Save it again with a recent peft.")
    if host and (own := _own_text_setting(adapter.folder, host)):
        raise SagetextError(
            f"It has its own {own}, and vLLM would use its host's. Remove that from its folder, or "
            f'set backend = "sagetext", or {OWN_ENDPOINT}.'
        )
    return max(update.rank for update in updates.values())


def largest_rank(adapters: Mapping[str, Adapter], model: Dimensions, host: Path | None) -> int:
    ranks = [0]
    for name, adapter in adapters.items():
        with naming_the_guest(name):
            ranks.append(checked_rank(adapter, model, host))
    return next(allowed for allowed in _RANKS if allowed >= max(ranks))


def slot_count(model: Dimensions, plan: VllmPlan, limits: Limits, rank: int) -> int:
    """How many adapters of this rank one batch may hold."""
    sizes = (each.inputs + each.outputs for each in projections(model.config).values())
    slot_tokens = rank * sum(sizes) / (2 * model.layers * model.kv_heads * model.head_size)
    if plan.cache_tokens - slot_tokens < context_range(model.context_length, limits)[0]:
        raise SagetextError(
            f"instance_type: the GPU has no room for an adapter of rank {rank} beside the model. "
            "Use a type with more memory on its GPU."
        )
    return max(1, min(int(_SLOTS_SHARE * plan.cache_tokens / slot_tokens), _MOST_SLOTS))


def adapter_flags(
    folders: Mapping[str, object],
    host_flags: Mapping[str, Any],
    rank: int,
    slots: int = _MOST_SLOTS,
) -> dict[str, Any]:
    """`folders` says by name where the server finds each adapter."""
    profile = Profile.read(host_flags["fingerprint-value"])
    assert profile
    return {
        "enable-lora": True,
        "lora-modules": [f"{profile.adapter_alias(name)}={at}" for name, at in folders.items()],
        "max-loras": min(len(folders), slots),
        "max-lora-rank": rank,
    }


def _own_text_setting(folder: Path, host: Path) -> str | None:
    if chat_template(folder) not in (None, chat_template(host)):
        return "chat template"
    if any((folder / name).is_file() for name in layout.VOCABULARY_NAMES):
        own, hosts = (
            (read_tokenizer(each).get_vocab(), special_tokens(each).get("eos_token"))
            for each in (folder, host)
        )
        if own != hosts:
            return "tokenizer"
    if (folder / GENERATION_CONFIG).is_file():
        ends = [
            layout.read_json(one / GENERATION_CONFIG).get("eos_token_id") for one in (folder, host)
        ]
        if SavedDefaults.read(folder) != SavedDefaults.read(host) or ends[0] not in (None, ends[1]):
            return GENERATION_CONFIG
    return None
