"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values."""

from typing import ClassVar

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config
from sagetext.engine.tuned.families.llama import Llama


class Qwen2(Llama):
    defaults: ClassVar[Config] = {
        **Llama.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def window(self, n: int) -> int | None:
        kinds = self.config.get("layer_types")
        slides = kinds[n] == "sliding_attention" if kinds else n >= self.config["max_window_layers"]
        return (
            self.config["sliding_window"]
            if slides and self.config.get("use_sliding_window")
            else None
        )

    def has_bias(self, name: str) -> bool:
        return name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    return Qwen2(config, checkpoint).architecture()
