"""Mistral: Llama with a sliding window."""

from sagetext.engine.tuned.families.llama import Llama


class Mistral(Llama):
    def window(self, n: int) -> int | None:
        return self.config.get("sliding_window")

    def has_bias(self, name: str) -> bool:
        return False


describe = Mistral.describe
