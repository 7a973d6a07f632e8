"""The frequencies of rotary positions."""

import numpy as np

from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import Config


def frequencies(rope: Config, size: int, context: int) -> Floats:
    """For the first `size` numbers of a head. `rope` holds the config's rotary options."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    match rope.get("rope_type", "default"):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope["factor"]
        case "llama3":
            # Llama 3's RoPE scaling lowers low frequencies, keeps high ones, and blends the rest.
            turns = rope.get("original_max_position_embeddings", context) * plain / (2 * np.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clip(0, 1)
            scaled = plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise NotImplementedError(f"rotary positions of the type {other}")
    return np.asarray(scaled, np.float32)
