"""GPT-2 in all sizes, DistilGPT2 and their fine-tunes."""

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config, Layer, Linear


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    def size(name: str, alias: str) -> int:
        return int(config.get(alias, config[name]))

    width = size("n_embd", "hidden_size")
    heads = size("n_head", "num_attention_heads")
    context = size("n_positions", "max_position_embeddings")
    inner = config.get("n_inner") or 4 * width
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0

    def conv(name: str, inputs: int, outputs: int) -> Linear:
        return checkpoint.linear(name, inputs, outputs, transposed=True)

    def layer(n: int) -> Layer[Linear]:
        divisor = n + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        return Layer(
            attention_norm=checkpoint.norm(f"h.{n}.ln_1", width),
            qkv=conv(f"h.{n}.attn.c_attn", width, 3 * width),
            attention_out=conv(f"h.{n}.attn.c_proj", width, width),
            attention_scale=scale / divisor,
            mlp_norm=checkpoint.norm(f"h.{n}.ln_2", width),
            mlp_in=conv(f"h.{n}.mlp.c_fc", width, inner),
            mlp_out=conv(f"h.{n}.mlp.c_proj", inner, width),
        )

    embeddings = checkpoint.tensor("wte.weight", config["vocab_size"], width)
    return Architecture(
        layers=size("n_layer", "num_hidden_layers"),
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
