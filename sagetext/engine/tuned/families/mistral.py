"""Mistral: Llama with a sliding window."""

from typing import ClassVar

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config
from sagetext.engine.tuned.families.llama import Llama


class Mistral(Llama):
    defaults: ClassVar[Config] = {
        **Llama.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def window(self, n: int) -> int | None:
        return self.config.get("sliding_window")

    def has_bias(self, name: str) -> bool:
        return False


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    return Mistral(config, checkpoint).architecture()
