"""SmolLM3: Llama with no rotation in some layers."""

from sagetext.engine.tuned.families.llama import Llama
from sagetext.engine.tuned.rotary import Rotation


class SmolLM3(Llama):
    def rotation(self, n: int) -> Rotation:
        # In spite of its name, this list holds 1 for a layer that rotates.
        listed = self.config.get("no_rope_layers")
        rotates = listed[n] if listed else (n + 1) % self.config["no_rope_layer_interval"]
        return super().rotation(n) if rotates else {}

    def window(self, n: int) -> int | None:
        if kinds := self.config.get("layer_types"):
            slides = kinds[n] == "sliding_attention"
        else:
            slides = self.config.get("use_sliding_window") and not self.rotation(n)
        return self.config.get("sliding_window") if slides else None


describe = SmolLM3.describe
