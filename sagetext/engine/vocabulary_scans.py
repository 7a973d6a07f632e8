"""The sampler's passes over a score for every token. The slow ones are compiled."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.kernels import scans
from sagetext.engine.kernels.library import load_library
from sagetext.engine.runner import Floats, Ids

_LARGEST = float(np.finfo(np.float32).max)


class Scans:
    def __init__(self) -> None:
        library = load_library()
        self._add_noise = library.function(scans.add_noise, brief=True)
        self._weigh = library.function(scans.weigh, brief=True)

    def noisy(self, scores: Floats, key: int, temperature: float) -> Floats:
        """Nearly (score / temperature + noise) * min(temperature, 1), which cannot overflow."""
        scores, ranks = np.ascontiguousarray(scores, np.float32), np.empty(len(scores), np.float32)
        weights = 1 / max(temperature, 1), min(temperature, 1)
        self._add_noise(len(scores), scores.ctypes.data, key, *weights, ranks.ctypes.data)
        return ranks

    def masses(
        self, scores: Floats, peak: float, temperature: float, low: float, high: float
    ) -> list[float]:
        """The sums of exp((score - peak) / temperature) below `low`, up to `high`, and above it."""
        scores, masses = np.ascontiguousarray(scores, np.float32), np.empty(3, np.float32)
        factor = min(1 / temperature, _LARGEST)
        self._weigh(len(scores), scores.ctypes.data, peak, factor, low, high, masses.ctypes.data)
        return list(masses.tolist())


load_scans = functools.cache(Scans)


def top_ids(scores: NDArray[Any], count: int) -> Ids:
    """The ids of the `count` highest scores and perhaps a few more, in the order of the ids."""
    groups = max(1024, 8 * count)
    # The count-th largest of the groups' maxima is a safe floor, and far cheaper than a partition.
    peaks = scores
    if len(scores) > 2 * groups:
        peaks = scores[: len(scores) // groups * groups].reshape(-1, groups).max(axis=0)
    return at_least_the_best(scores, peaks, min(count, len(peaks)))


def at_least_the_best(scores: NDArray[Any], among: NDArray[Any], count: int) -> Ids:
    """Where `scores` reach the `count`-th highest of `among`."""
    ordered = among.copy()
    ordered.partition(-count)
    ids: Ids = (scores >= ordered[-count]).nonzero()[0]
    return ids
