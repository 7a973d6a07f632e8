"""Which models the tuned runner implements. The torch runner takes the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sagetext.contract.tasks import GENERATION, TASKS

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
    # transformers' values for what a config.json leaves out, as a `text_config` often does.
    defaults: Config
    # Whether the MLP has a gate.
    gated: bool = True

    def varied(self, *, options: Config | None = None, **defaults: Any) -> "Family":
        """A family that is like this one, but for these."""
        return replace(
            self, options=options or self.options, defaults={**self.defaults, **defaults}
        )

    def tied(self, config: Config) -> bool:
        return bool(config.get("tie_word_embeddings", self.tied_by_default))


_ACTIVATIONS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu", "swish")
_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope")
_ROTARY = {"hidden_act": _ACTIVATIONS, "rope_type": _SCALINGS}
_WHOLE_ROTARY = {**_ROTARY, "partial_rotary_factor": (1.0, None)}
_LLAMA = Family(
    layers="num_hidden_layers",
    width="hidden_size",
    heads="num_attention_heads",
    embedding="embed_tokens.weight",
    tied_by_default=False,
    options={**_WHOLE_ROTARY, "rope_interleaved": (False, None)},
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "rope_theta": 10000,
    },
)
_MISTRAL = _LLAMA.varied(
    # transformers reads a Mistral that has `layer_types` as a Ministral.
    options={**_WHOLE_ROTARY, "layer_types": ()},
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    sliding_window=4096,
)
_QWEN2 = _LLAMA.varied(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
    sliding_window=4096,
    max_window_layers=28,
)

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
        defaults={
            "vocab_size": 50257,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "n_positions": 1024,
        },
        gated=False,
    ),
    "gpt_neo": Family(
        layers="num_layers",
        width="hidden_size",
        heads="num_heads",
        embedding="wte.weight",
        tied_by_default=True,
        options={"activation_function": _ACTIVATIONS},
        defaults={"vocab_size": 50257, "hidden_size": 2048, "num_layers": 24, "num_heads": 16},
        gated=False,
    ),
    "gpt_neox": replace(
        _LLAMA,
        embedding="embed_in.weight",
        options=_ROTARY,
        defaults={
            "vocab_size": 50432,
            "hidden_size": 6144,
            "intermediate_size": 24576,
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
        },
        gated=False,
    ),
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL.varied(
        vocab_size=131072,
        num_hidden_layers=34,
        head_dim=128,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
        sliding_window=None,
    ),
    "phi3": _LLAMA.varied(
        options={**_ROTARY, "rope_type": ("default", "longrope")},
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    ),
    "qwen2": _QWEN2,
    "qwen3": _QWEN2.varied(head_dim=128),
    "smollm3": replace(_LLAMA, tied_by_default=True).varied(
        vocab_size=128256,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2_000_000,
        no_rope_layer_interval=4,
    ),
    "gemma3_text": replace(_LLAMA, tied_by_default=True).varied(
        options={
            **_WHOLE_ROTARY,
            "hidden_activation": _ACTIVATIONS,
            # With this older spelling of `rope_type`, transformers may not scale the positions.
            "type": ("default",),
            "rope_type": ("default", "linear", "llama3", "yarn"),
            # transformers does not look for this among the options for one kind of layer.
            "truncate": (True,),
            "attn_logit_softcapping": (None,),
            "final_logit_softcapping": (None,),
            "use_bidirectional_attention": (False, None),
        },
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        hidden_activation="gelu_pytorch_tanh",
        query_pre_attn_scalar=256,
        sliding_window=4096,
        sliding_window_pattern=6,
        rope_theta=1_000_000,
        rope_local_base_freq=10000,
    ),
}
# The families that the kernels run for a task that does not generate.
ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")
_ENCODER_OPTIONS: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": _ACTIVATIONS,
    "activation": _ACTIVATIONS,
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({}, None),
}
# transformers has always had these, and their tokenizers are built here without it.
OLDEST_FAMILIES = ("gpt2", "gpt_neo", "llama")
# Models that are served for text alone, each with its language model's type unless one is stated.
WITH_VISION = {"gemma3": "gemma3_text", "mistral3": "mistral"}


def text_config(config: Config) -> Config:
    """Of a model with a vision tower, the config of the part that we serve. Otherwise `config`."""
    default_type = WITH_VISION.get(config.get("model_type", ""))
    if default_type is None or not isinstance(text := config.get("text_config"), dict):
        return config
    tied = config.get("tie_word_embeddings", True)
    return {"model_type": default_type, **text, "tie_word_embeddings": tied}


def is_encoder_decoder(config: Config) -> bool:
    return bool(config.get("is_encoder_decoder"))


def needs_torch(config: Config, task: str = GENERATION.name) -> bool:
    """On a CPU. A GPU always needs it."""
    if TASKS[task].generates:
        return why_torch(config) is not None
    return config.get("model_type") not in ENCODERS or any(
        config.get(option, values[0]) not in values for option, values in _ENCODER_OPTIONS.items()
    )


def why_torch(config: Config) -> str | None:
    """What the tuned runner does not implement in this model, or None where it runs it."""
    config = text_config(config)
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        return f"model_type = {config.get('model_type')!r}"
    if is_encoder_decoder(config):
        return "is_encoder_decoder = true"
    options = rope_options(config)
    # Gemma 3 has rotary options for each kind of layer.
    by_kind = config.get("rope_parameters") or {}
    nested = [
        rope_options({"rope_parameters": each})
        for each in by_kind.values()
        if isinstance(each, dict)
    ]
    if nested and config["model_type"] != "gemma3_text":
        return "rope_parameters for each kind of layer"
    for given in (options, *nested):
        for option, implemented in family.options.items():
            if option in given and given[option] not in implemented:
                return f"{option} = {given[option]!r}"
    return None


def rope_options(config: Config) -> dict[str, Any]:
    """The config with its rotary options, which transformers has spelled in three ways, on top."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "type" in rope:
        rope.setdefault("rope_type", rope["type"])
    if config.get("model_type") == "phi3" and rope.get("rope_type") in ("su", "yarn"):
        # Phi-3's first releases had these names for LongRoPE.
        rope["rope_type"] = "longrope"
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    return {**config, **{name: value for name, value in rope.items() if value is not None}}
