"""The sizes of a model that decide its memory and its speed, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sagetext.models.families import ENCODERS, FAMILIES, Config
from sagetext.models.gguf.facts import FROM_GGUF, GgufFacts

if TYPE_CHECKING:
    from sagetext.models.folder import ModelFiles

# For a model with no limit of its own, such as one with ALiBi or T5's buckets.
_DEFAULT_CONTEXT = 2048
# transformers leaves out of config.json what equals its default, above all in `text_config`.
_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
_DEFAULTS: dict[str, Config] = {
    **{name: family.defaults for name, family in FAMILIES.items()},
    **dict.fromkeys(("bert", "xlm-roberta"), _BERT),
    "roberta": {**_BERT, "vocab_size": 50265},
}

# The names that families give each size. An encoder-decoder's cache is its decoder's.
_LAYERS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "n_embed", "dim")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")
_INNER = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "decoder_ffn_dim", "hidden_dim")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_LEARNED_POSITIONS = ("gpt2", "gpt_neo", *ENCODERS)
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Dimensions:
    """A model without its weights. A size that neither config nor checkpoint gives is 0."""

    config: Config
    # What the checkpoint is known to hold, which wins over what the config implies.
    stored_parameters: int | None = None
    stored_bytes: int | None = None
    # The tensors of a quantized GGUF file, which are served as they are under any precision.
    gguf_bytes: int | None = None
    # Where a LoRA runs beside its 16-bit base under `exact`, the most that its matrices take.
    low_rank_bytes: int | None = None

    @classmethod
    def of(cls, files: "ModelFiles") -> "Dimensions":
        if files.gguf:
            return cls.of_gguf(files.gguf)
        if files.config.get("quantization_config"):
            # Its tensors pack several weights in a number, so counting them says nothing.
            return cls(files.config, None, sum(path.stat().st_size for path in files.weights))
        stored = files.parameters * (4 - 2 * files.sixteen_bit)
        return cls(files.config, files.parameters, stored, low_rank_bytes=_low_rank_bytes(files))

    @classmethod
    def of_gguf(cls, facts: GgufFacts) -> "Dimensions":
        packed = facts.weight_bytes if facts.quantized else None
        return cls(facts.config, facts.parameters, facts.weight_bytes, packed)

    @property
    def is_gguf(self) -> bool:
        return bool(self.config.get(FROM_GGUF))

    @property
    def layers(self) -> int:
        return self._size(*_LAYERS, "n_layers")

    @property
    def width(self) -> int:
        return self._size(*_WIDTH)

    @property
    def heads(self) -> int:
        return self._size(*_HEADS) or 1

    @property
    def kv_heads(self) -> int:
        return self._size("num_key_value_heads") or self.heads

    @property
    def head_size(self) -> int:
        return self._size("head_dim", "d_kv") or self.width // self.heads

    @property
    def inner(self) -> int:
        """The width of one MLP, or of one expert."""
        return self._size("moe_intermediate_size", *_INNER) or 4 * self.width

    @property
    def vocabulary(self) -> int:
        return self._size("vocab_size")

    @property
    def context_length(self) -> int:
        return self._size(*_CONTEXT) or _DEFAULT_CONTEXT

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, how many positions a token sees. None is all of them."""
        text, window = self._text, self._size("sliding_window") or None
        if text.get("use_sliding_window") is False:
            slides = [False] * self.layers
        elif isinstance(kinds := text.get("layer_types"), list) and len(kinds) == self.layers:
            slides = [kind == "sliding_attention" for kind in kinds]
        elif pattern := self._size("sliding_window_pattern"):
            slides = [bool((n + 1) % pattern) for n in range(self.layers)]
        else:
            slides = [text.get("model_type") in ("mistral", "phi3")] * self.layers
        return tuple(window if each else None for each in slides)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.width

    @property
    def table_parameters(self) -> int:
        """The embeddings, the output head where it is not tied to them, and learned positions."""
        family = FAMILIES.get(self._text.get("model_type", ""))
        tied = self._text.get("tie_word_embeddings", family.tied_by_default if family else False)
        # An encoder has no head for its vocabulary.
        tied = tied or self._text.get("model_type") in ENCODERS
        learned = self._text.get("model_type") in _LEARNED_POSITIONS
        return self.head_parameters * (2 - bool(tied)) + learned * self.context_length * self.width

    @property
    def body_parameters(self) -> int:
        """All but the tables. These are the weights that get quantized."""
        # A checkpoint with a `text_config` also holds a vision tower, which is no part of this.
        if self.stored_parameters and "text_config" not in self.config:
            return max(self.stored_parameters - self.table_parameters, 0)
        body = self._layer_parameters(self._size(*_EXPERTS) or 1) * self.layers
        # The encoder is as large again, and each decoder layer also attends to it.
        return body * 5 // 2 if self.config.get("is_encoder_decoder") else body

    @property
    def active_parameters(self) -> int:
        """What one token reads of the body, which in a mixture of experts is a part."""
        if not self._size(*_EXPERTS):
            return self.body_parameters
        return self._layer_parameters(self._size("num_experts_per_tok") or 1) * self.layers

    @property
    def parameters(self) -> int:
        return self.stored_parameters or self.body_parameters + self.table_parameters

    @property
    def described(self) -> str:
        """A count from the config alone is off by the norms and the biases, so it is rounded."""
        if self.stored_parameters:
            return f"{self.stored_parameters:,} parameters"
        if (count := self.parameters) >= 10**9:
            return f"{count / 10**9:.1f} billion parameters"
        return f"{count / 10**6:.3g} million parameters"

    @property
    def saved_dtype(self) -> str:
        named = (each.get(key) for each in (self.config, self._text) for key in _DTYPE_KEYS)
        return str(next(filter(None, named), "float32"))

    @property
    def float_bytes(self) -> int:
        """For one weight that is not quantized, as it was saved."""
        if self.stored_parameters and self.stored_bytes:
            return 2 if self.stored_bytes < 2.1 * self.stored_parameters else 4
        return 2 if self.saved_dtype in ("float16", "bfloat16") else 4

    @property
    def checkpoint_bytes(self) -> int:
        """The files of its weights. For quantized ones whose files are unseen, it is too high."""
        return self.stored_bytes or self.parameters * self.float_bytes

    @property
    def quantization(self) -> Mapping[str, Any]:
        stated = self.config.get("quantization_config") or self._text.get("quantization_config")
        return stated if isinstance(stated, dict) else {}

    @property
    def _text(self) -> Config:
        """The language model's own config, where it is one part of a model."""
        inner = self.config.get("text_config")
        text = {**self.config, **(inner if isinstance(inner, dict) else {})}
        return {**_DEFAULTS.get(str(text.get("model_type")), {}), **text}

    def _size(self, *keys: str) -> int:
        text = self._text
        return next((text[key] for key in keys if type(text.get(key)) is int and text[key] > 0), 0)

    def _layer_parameters(self, experts: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        # The families that have a gate in their MLP are, in practice, those with an RMSNorm.
        gated = "rms_norm_eps" in self._text
        mlp = (2 + gated) * (experts * self.inner + self._size("shared_expert_intermediate_size"))
        # The norms and biases are at most this many vectors.
        return (attention + mlp + 16) * self.width


def _low_rank_bytes(files: "ModelFiles") -> int | None:
    """None unless that leaves nearly every weight in 16 bits."""
    if not files.adapter:
        return None
    from sagetext.models.lora.merge import low_rank_updates

    updates = low_rank_updates(files).values()
    merged = sum(path.stat().st_size for path in files.weights)
    if not updates or merged - 2 * sum(one.base.size for one in updates) > 2.1 * files.parameters:
        return None
    # The outputs are padded to whole panels of 32.
    return sum(4 * one.rank * (sum(one.sizes) + 64) for one in updates)
