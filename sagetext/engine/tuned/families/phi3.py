"""Phi-3: Mistral with fused projections, whose rotation may leave part of each head."""

from sagetext.engine.tuned.architecture import Linear
from sagetext.engine.tuned.families.mistral import Mistral


class Phi3(Mistral):
    def qkv(self, n: int) -> Linear:
        outputs = (self.heads + 2 * self.kv_heads) * self.head_size
        return self.linear(n, "self_attn.qkv_proj", self.width, outputs)

    def mlp_in(self, n: int) -> Linear:
        return self.linear(n, "mlp.gate_up_proj", self.width, 2 * self.inner)


describe = Phi3.describe
