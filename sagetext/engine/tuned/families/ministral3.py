"""Ministral 3: Mistral with YaRN, whose queries grow past the original context."""

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config
from sagetext.engine.tuned.families.mistral import Mistral
from sagetext.engine.tuned.rotary import Rotation
from sagetext.models.families import rope_options

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral):
    def rotation(self, n: int) -> Rotation:
        rope, rotation = rope_options(self.config), super().rotation(n)
        rotation["original_context"] = rope.get("original_max_position_embeddings", self.context)
        rotation["query_growth"] = rope.get("llama_4_scaling_beta", 0.0)
        return rotation


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    rope = config.get("rope_parameters") or _DEFAULT_ROPE
    return Ministral3.describe({**config, "rope_parameters": rope}, checkpoint)
