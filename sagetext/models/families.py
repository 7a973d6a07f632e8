"""Which models the tuned onnxruntime path implements. The torch runner takes the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    # The config's keys for the model's size.
    layers: str
    width: str
    heads: str
    embedding: str
    tied_by_default: bool
    # The values implemented, for each option that is not implemented in full. Every default is.
    options: Mapping[str, tuple[Any, ...]]
    # What onnxruntime's attention kernel needs a head's size to be a multiple of.
    head_multiple: int = 8

    def tied(self, config: Config) -> bool:
        return bool(config.get("tie_word_embeddings", self.tied_by_default))


_ACTIVATIONS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu", "swish")

FAMILIES = {
    "gpt2": Family(
        layers="n_layer",
        width="n_embd",
        heads="n_head",
        embedding="wte.weight",
        tied_by_default=True,
        options={
            "activation_function": _ACTIVATIONS,
            "add_cross_attention": (False,),
            "pruned_heads": ({}, None),
        },
    ),
    "gpt_neo": Family(
        layers="num_layers",
        width="hidden_size",
        heads="num_heads",
        embedding="wte.weight",
        tied_by_default=True,
        options={"activation_function": _ACTIVATIONS},
    ),
    "llama": Family(
        layers="num_hidden_layers",
        width="hidden_size",
        heads="num_attention_heads",
        embedding="embed_tokens.weight",
        tied_by_default=False,
        options={
            "hidden_act": _ACTIVATIONS,
            "rope_type": ("default", "linear", "llama3"),
            "rope_interleaved": (False, None),
            "partial_rotary_factor": (1.0, None),
        },
        head_multiple=16,
    ),
}


def is_encoder_decoder(config: Config) -> bool:
    return bool(config.get("is_encoder_decoder"))


def needs_torch(config: Config) -> bool:
    return why_torch(config) is not None


def why_torch(config: Config) -> str | None:
    """What the tuned path does not implement in this model, or None where it runs it."""
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        return f"model_type = {config.get('model_type')!r}"
    if is_encoder_decoder(config):
        return "is_encoder_decoder = true"
    options = _with_rope_options(config)
    for option, implemented in family.options.items():
        if option in options and options[option] not in implemented:
            return f"{option} = {options[option]!r}"
    width, heads = config.get(family.width), config.get(family.heads)
    head_size = config.get("head_dim") or (width // heads if width and heads else 0)
    if head_size % family.head_multiple:
        return f"attention heads of size {head_size}"
    return None


def _with_rope_options(config: Config) -> dict[str, Any]:
    """transformers has spelled the rotary options in three ways."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "type" in rope:
        rope.setdefault("rope_type", rope["type"])
    return {**config, **rope}
