"""A copy of the output head in 4 or 8 bits, whose estimates draw up a shortlist of tokens."""

from dataclasses import dataclass

import numpy as np

from sagetext.engine.kernels.quantized import IntegerKind
from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import Linear
from sagetext.engine.tuned.packing import Packed, pack_integers
from sagetext.engine.tuned.smoothing import Statistics, absorbing, smoothing_scales


@dataclass(frozen=True)
class SmallHead:
    # The mean of the hidden state, what it is multiplied by once centred, and the table's mean row.
    smoothing: Floats
    product: Packed


def build_small_head(table: Floats, seen: Statistics, kind: IntegerKind) -> SmallHead:
    # What all the rows share says nothing about their order, and would use up the bits.
    common = table.mean(axis=0, dtype=np.float64).astype(np.float32)
    weight = (table - common).T
    divisor = smoothing_scales(np.sqrt(seen.variance), weight)
    product = pack_integers(absorbing(Linear(weight), seen.mean, divisor), kind)
    return SmallHead(np.stack([seen.mean, 1 / divisor, common]), product)
