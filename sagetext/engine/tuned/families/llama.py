"""Llama, and the models that share its architecture, such as SmolLM2.

Most other families differ from it in a few places, so they subclass `Llama`.
"""

from sagetext.engine.tuned.architecture import (
    Architecture,
    Checkpoint,
    Config,
    Layer,
    Linear,
    Norm,
    side_by_side,
)
from sagetext.engine.tuned.rotary import Rotation, rotation
from sagetext.models.families import FAMILIES, rope_options


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.width: int = self.config["hidden_size"]
        self.inner: int = self.config["intermediate_size"]
        self.heads: int = self.config["num_attention_heads"]
        self.kv_heads: int = self.config.get("num_key_value_heads") or self.heads
        self.head_size: int = self.config.get("head_dim") or self.width // self.heads
        self.context: int = self.config["max_position_embeddings"]

    @classmethod
    def describe(cls, config: Config, checkpoint: Checkpoint) -> Architecture:
        return cls(config, checkpoint).architecture()

    def architecture(self) -> Architecture:
        config = self.config
        embeddings = self.checkpoint.tensor("embed_tokens.weight", config["vocab_size"], self.width)
        tied = FAMILIES[config["model_type"]].tied(config)
        return Architecture(
            layers=config["num_hidden_layers"],
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            context_length=self.context,
            epsilon=config["rms_norm_eps"],
            activation=config["hidden_act"],
            embeddings=embeddings,
            head=self.checkpoint.head(embeddings, tied=tied),
            final_norm=self.norm("norm"),
            layer=self.layer,
        )

    def layer(self, n: int) -> Layer[Linear]:
        return Layer(
            attention_norm=self.norm(f"layers.{n}.input_layernorm"),
            qkv=self.qkv(n),
            attention_out=self.linear(
                n, "self_attn.o_proj", self.heads * self.head_size, self.width
            ),
            attention_scale=self.head_size**-0.5,
            mlp_norm=self.norm(f"layers.{n}.post_attention_layernorm"),
            mlp_in=self.mlp_in(n),
            mlp_out=self.linear(n, "mlp.down_proj", self.inner, self.width),
            window=self.window(n),
            **self.rotation(n),
        )

    def qkv(self, n: int) -> Linear:
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return side_by_side(
            *(
                self.linear(n, f"self_attn.{part}_proj", self.width, count * self.head_size)
                for part, count in counts.items()
            )
        )

    def mlp_in(self, n: int) -> Linear:
        parts = (
            self.linear(n, f"mlp.{part}_proj", self.width, self.inner) for part in ("gate", "up")
        )
        return side_by_side(*parts)

    def window(self, n: int) -> int | None:
        return None

    def rotation(self, n: int) -> Rotation:
        rope = rope_options(self.config)
        size = int(self.head_size * (rope.get("partial_rotary_factor") or 1))
        return rotation(rope, size, self.context)

    def has_bias(self, name: str) -> bool:
        return bool(self.config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"))

    def linear(self, n: int, name: str, inputs: int, outputs: int) -> Linear:
        return self.checkpoint.linear(
            f"layers.{n}.{name}", inputs, outputs, bias=self.has_bias(name)
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        return self.checkpoint.norm(name, width or self.width, shift=False)

    def head_norms(self, n: int) -> list[Norm]:
        return [self.norm(f"layers.{n}.self_attn.{part}_norm", self.head_size) for part in "qk"]


describe = Llama.describe
