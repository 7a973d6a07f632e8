"""Rounds weights to 8 or 4 bits, after smoothing the activations as SmoothQuant does.

A few channels of a transformer's activations are tens of times larger than the rest, and would set
the scale of every block that they fall in. Each channel is centred and rescaled, and the inverse
goes into the weights, so the product is unchanged and nothing is added at run time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import Layer, Linear, Norm
from sagetext.engine.tuned.writer import Graph

_BLOCKS = {8: (32,), 4: (128, 64, 32)}
# Output channels rounded at once, which bounds the memory for a large head.
_CHUNK = 4096
# Position 0 is an attention sink: its activations are outliers, and every token attends to it.
# Leaving it out of the scales doubles GPT-2's error.
_FIRST_WEIGHT = 0.3


@dataclass(frozen=True)
class Statistics:
    """For each channel of an activation. The mean and the variance leave out position 0."""

    mean: Floats
    variance: Floats
    first: Floats

    def spread(self, *, centred: bool) -> Floats:
        centre = self.mean if centred else 0
        first = _FIRST_WEIGHT * (self.first - centre) ** 2
        return np.sqrt(self.variance + (self.mean - centre) ** 2 + first)


def smoothing_scales(activation_spread: Floats, *weights: Floats) -> Floats:
    """SmoothQuant's divisor for each input channel, which moves half its range to the weights."""
    squares = sum(np.einsum("io,io->i", weight, weight) for weight in weights)
    ratio = _floored(activation_spread) / _floored(np.sqrt(squares))
    return np.asarray(np.sqrt(ratio / np.median(ratio)), np.float32)


def smoothed(layer: Layer, attention_input: Statistics, mlp_input: Statistics) -> Layer:
    """An equivalent layer whose activations lose less to quantization."""
    attention_norm, (qkv,) = _after_norm(layer.attention_norm, (layer.qkv,), attention_input)
    mlp_norm, mlp_in = _after_norm(layer.mlp_norm, layer.mlp_in, mlp_input)
    return replace(layer, attention_norm=attention_norm, qkv=qkv, mlp_norm=mlp_norm, mlp_in=mlp_in)


def absorbing(linear: Linear, centre: Floats | None, divisor: Floats) -> Linear:
    """The layer that gives the same output when its input is (input - centre) / divisor."""
    bias = linear.bias
    if centre is not None:
        bias = centre @ linear.weight + (0 if bias is None else bias)
    return Linear(linear.weight * divisor[:, None], bias)


def add_quantized(graph: Graph, value: str, linear: Linear, *, bits: int) -> str:
    inputs, outputs = linear.weight.shape
    block = next((size for size in _BLOCKS[bits] if inputs % size == 0), 32)
    blocks = -(-inputs // block)
    packed = np.empty((outputs, blocks, block * bits // 8), np.uint8)
    scales = np.empty((outputs, blocks), np.float32)
    half = 2 ** (bits - 1)
    for start in range(0, outputs, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        rows = np.ascontiguousarray(linear.weight[:, chunk].T)
        rows = np.pad(rows, ((0, 0), (0, -inputs % block))).reshape(-1, blocks, block)
        high, low = rows.max(axis=2), rows.min(axis=2)
        # There is one more level below zero than above, so the largest weight is put there.
        scale = np.where(high > -low, high, low) / -half
        scales[chunk] = scale
        rows /= np.where(scale == 0, 1, scale)[..., None]
        levels = (np.rint(rows) + half).clip(0, 2 * half - 1).astype(np.uint8)
        packed[chunk] = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    return graph.add(
        "MatMulNBits",
        *(value, graph.constant(packed), graph.constant(scales), "", ""),
        graph.constant(linear.bias),
        K=inputs,
        N=outputs,
        bits=bits,
        block_size=block,
        # Integer arithmetic. The default unpacks every weight on every run.
        accuracy_level=4,
    )


def _after_norm(
    norm: Norm, linears: Sequence[Linear], seen: Statistics
) -> tuple[Norm, tuple[Linear, ...]]:
    # An RMSNorm has no shift to hold a centre.
    centre = None if norm.shift is None else seen.mean
    divisor = smoothing_scales(
        seen.spread(centred=centre is not None), *(each.weight for each in linears)
    )
    shift = None if norm.shift is None else (norm.shift - seen.mean) / divisor
    absorbed = tuple(absorbing(linear, centre, divisor) for linear in linears)
    return Norm(norm.scale / divisor, shift), absorbed


def _floored(spread: Floats) -> Floats:
    """A channel that was near zero in calibration may not be on other text."""
    return np.maximum(spread, max(float(np.median(spread)) / 100, 1e-12))
