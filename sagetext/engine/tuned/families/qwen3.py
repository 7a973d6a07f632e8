"""Qwen3: Qwen2 with an RMSNorm on each head of the queries and keys, in place of the biases."""

from dataclasses import replace

from sagetext.engine.tuned.architecture import Layer, Linear
from sagetext.engine.tuned.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    def layer(self, n: int) -> Layer[Linear]:
        return replace(super().layer(n), head_norms=self.head_norms(n))

    def has_bias(self, name: str) -> bool:
        return name.startswith("self_attn") and bool(self.config.get("attention_bias"))


describe = Qwen3.describe
