"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values."""

from sagetext.engine.tuned.families.llama import Llama


class Qwen2(Llama):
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


describe = Qwen2.describe
