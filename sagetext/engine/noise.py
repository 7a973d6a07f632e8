"""The randomness behind sampling, as a pure function of (seed, sequence, position, token).

This is the Gumbel-max trick: add Gumbel noise to the scores, and take the largest. No generator's
state advances, so a seed gives one text whatever else is in the batch, whichever tokens were
shortlisted, and however often speculative decoding redoes a position.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.runner import Ids

# SplitMix64's constants.
STEP = np.uint64(0x9E3779B97F4A7C15)
ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_BITS = 52


def noise_key(seed: int, sequence: int, position: int) -> int:
    digest = hashlib.blake2b(f"{seed:x} {sequence} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def gumbel(key: int, ids: Ids) -> NDArray[np.float64]:
    state = ids.astype(np.uint64) * STEP
    state += np.uint64(key)
    for shift, multiplier in ROUNDS:
        state ^= state >> shift
        state *= multiplier
    state >>= np.uint64(64 - _BITS)
    # The half keeps it off 0 and 1, where a logarithm would be infinite.
    uniform = (state.view(np.int64) + 0.5) * 2.0**-_BITS
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
