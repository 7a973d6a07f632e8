"""Llama, and the models that share its architecture, such as SmolLM2."""

import numpy as np

from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import (
    Architecture,
    Checkpoint,
    Config,
    Layer,
    Linear,
    side_by_side,
)


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    width = config.get("hidden_size", 4096)
    inner = config.get("intermediate_size", 11008)
    heads = config.get("num_attention_heads", 32)
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or width // heads
    context = config.get("max_position_embeddings", 2048)

    def layer(n: int) -> Layer:
        def attention(name: str, inputs: int, outputs: int) -> Linear:
            bias = config.get("attention_bias", False)
            return checkpoint.linear(f"layers.{n}.self_attn.{name}", inputs, outputs, bias=bias)

        def mlp(name: str, inputs: int, outputs: int) -> Linear:
            bias = config.get("mlp_bias", False)
            return checkpoint.linear(f"layers.{n}.mlp.{name}", inputs, outputs, bias=bias)

        return Layer(
            attention_norm=checkpoint.norm(f"layers.{n}.input_layernorm", width, shift=False),
            qkv=side_by_side(
                attention("q_proj", width, heads * head_size),
                attention("k_proj", width, kv_heads * head_size),
                attention("v_proj", width, kv_heads * head_size),
            ),
            attention_out=attention("o_proj", heads * head_size, width),
            attention_scale=head_size**-0.5,
            mlp_norm=checkpoint.norm(f"layers.{n}.post_attention_layernorm", width, shift=False),
            mlp_in=(mlp("gate_proj", width, inner), mlp("up_proj", width, inner)),
            mlp_out=mlp("down_proj", inner, width),
        )

    embeddings = checkpoint.tensor("embed_tokens.weight", config.get("vocab_size", 32000), width)
    return Architecture(
        layers=config.get("num_hidden_layers", 32),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=context,
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=config.get("hidden_act", "silu"),
        embeddings=embeddings,
        head=checkpoint.head(embeddings, tied=config.get("tie_word_embeddings", False)),
        final_norm=checkpoint.norm("norm", width, shift=False),
        layer=layer,
        frequencies=_frequencies(config, head_size, context),
    )


def _frequencies(config: Config, head_size: int, context: int) -> Floats:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = float(rope.get("rope_theta") or config.get("rope_theta") or 10000)
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope["factor"]
        case "llama3":
            # Llama 3's RoPE scaling lowers low frequencies, keeps high ones, and blends the rest.
            turns = rope.get("original_max_position_embeddings", context) * plain / (2 * np.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clip(0, 1)
            scaled = plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise NotImplementedError(f"rotary positions of the type {other}")
    return np.asarray(scaled, np.float32)
