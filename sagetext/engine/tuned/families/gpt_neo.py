"""GPT-Neo: GPT-2 with unscaled attention, and a window on some layers."""

from sagetext.engine.tuned.architecture import (
    Architecture,
    Checkpoint,
    Config,
    Layer,
    Linear,
    side_by_side,
)


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    width = config["hidden_size"]
    heads = config.get("num_attention_heads", config["num_heads"])
    context = config.get("max_position_embeddings", 2048)
    inner = config.get("intermediate_size") or 4 * width
    patterns = config.get("attention_types") or [[["global", "local"], 12]]
    kinds = config.get("attention_layers") or [
        kind for pattern, repeats in patterns for kind in pattern * repeats
    ]

    def layer(n: int) -> Layer[Linear]:
        attention = f"h.{n}.attn.attention"
        projections = (
            checkpoint.linear(f"{attention}.{part}_proj", width, width, bias=False)
            for part in "qkv"
        )
        return Layer(
            attention_norm=checkpoint.norm(f"h.{n}.ln_1", width),
            qkv=side_by_side(*projections),
            attention_out=checkpoint.linear(f"{attention}.out_proj", width, width),
            attention_scale=1.0,
            mlp_norm=checkpoint.norm(f"h.{n}.ln_2", width),
            mlp_in=checkpoint.linear(f"h.{n}.mlp.c_fc", width, inner),
            mlp_out=checkpoint.linear(f"h.{n}.mlp.c_proj", inner, width),
            window=config.get("window_size", 256) if kinds[n] == "local" else None,
        )

    embeddings = checkpoint.tensor("wte.weight", config["vocab_size"], width)
    return Architecture(
        layers=config.get("num_hidden_layers", config["num_layers"]),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context_length=context,
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        activation=config.get("activation_function", "gelu_new"),
        embeddings=embeddings,
        head=checkpoint.head(embeddings, tied=config.get("tie_word_embeddings", True)),
        final_norm=checkpoint.norm("ln_f", width),
        layer=layer,
        positions=checkpoint.tensor("wpe.weight", context, width),
    )
