"""Gemma 3 for text: four norms a layer, scaled embeddings, and a window on most layers."""

from dataclasses import replace

from sagetext.engine.tuned.architecture import Architecture, Layer, Linear, Norm
from sagetext.engine.tuned.families.llama import Llama
from sagetext.engine.tuned.rotary import Rotation, rotation


class Gemma3(Llama):
    def architecture(self) -> Architecture:
        activation = self.config["hidden_activation"]
        return replace(
            super().architecture(), activation=activation, embedding_scale=self.width**0.5
        )

    def layer(self, n: int) -> Layer[Linear]:
        layer = super().layer(n)
        return replace(
            layer,
            attention_scale=self.config["query_pre_attn_scalar"] ** -0.5,
            head_norms=self.head_norms(n),
            # Llama's name for the norm before the MLP here names the one after the attention.
            attention_out_norm=layer.mlp_norm,
            mlp_norm=self.norm(f"layers.{n}.pre_feedforward_layernorm"),
            mlp_out_norm=self.norm(f"layers.{n}.post_feedforward_layernorm"),
        )

    def window(self, n: int) -> int | None:
        return self.config["sliding_window"] if self._slides(n) else None

    def rotation(self, n: int) -> Rotation:
        config, by_kind = self.config, self.config.get("rope_parameters") or {}
        if self._slides(n):
            rope = {
                "rope_theta": config["rope_local_base_freq"],
                **(by_kind.get("sliding_attention") or {}),
            }
        else:
            rope = {"rope_theta": config["rope_theta"], **(by_kind.get("full_attention") or {})}
            rope |= config.get("rope_scaling") or {}
        return rotation(rope, self.head_size, self.context)

    def has_bias(self, name: str) -> bool:
        return name.startswith("self_attn") and bool(self.config.get("attention_bias"))

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(1 + super().norm(name, width).scale)

    def _slides(self, n: int) -> bool:
        kinds = self.config.get("layer_types")
        return bool(
            kinds[n] == "sliding_attention"
            if kinds
            else (n + 1) % self.config["sliding_window_pattern"]
        )


describe = Gemma3.describe
