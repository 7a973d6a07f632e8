"""GPT-NeoX and Pythia: attention and the MLP side by side, and rotation of part of each head."""

import numpy as np

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config, Layer, Linear
from sagetext.engine.tuned.rotary import rotation
from sagetext.models.families import rope_options


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_size = width // heads
    context = config.get("max_position_embeddings", 2048)
    bias = config.get("attention_bias", True)
    older = {
        "rope_theta": config.get("rotary_emb_base", 10000),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
    }
    rope = rope_options({**config, **older})
    rotated = rotation(rope, int(head_size * rope["partial_rotary_factor"]), context)

    def qkv(name: str) -> Linear:
        """The checkpoint has each head's query, key and value together."""
        saved = checkpoint.linear(name, width, 3 * width, bias=bias)
        order = np.arange(3 * width).reshape(heads, 3, -1).swapaxes(0, 1).ravel()
        return Linear(
            saved.weight.T[order].T,
            None if saved.bias is None else saved.bias[order],
            tuple(blocks.rows(order) for blocks in saved.blocks),
        )

    def layer(n: int) -> Layer[Linear]:
        name = f"layers.{n}"
        return Layer(
            attention_norm=checkpoint.norm(f"{name}.input_layernorm", width),
            qkv=qkv(f"{name}.attention.query_key_value"),
            attention_out=checkpoint.linear(f"{name}.attention.dense", width, width, bias=bias),
            attention_scale=head_size**-0.5,
            mlp_norm=checkpoint.norm(f"{name}.post_attention_layernorm", width),
            mlp_in=checkpoint.linear(f"{name}.mlp.dense_h_to_4h", width, inner),
            mlp_out=checkpoint.linear(f"{name}.mlp.dense_4h_to_h", inner, width),
            parallel=config.get("use_parallel_residual", True),
            **rotated,
        )

    embeddings = checkpoint.tensor("embed_in.weight", config["vocab_size"], width)
    return Architecture(
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        context_length=context,
        epsilon=config.get("layer_norm_eps", 1e-5),
        activation=config.get("hidden_act", "gelu"),
        embeddings=embeddings,
        head=checkpoint.head(embeddings, tied=config.get("tie_word_embeddings", False)),
        final_norm=checkpoint.norm("final_layer_norm", width),
        layer=layer,
    )
