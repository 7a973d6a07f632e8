"""Lays weights out as the kernels read them, in the checkpoint's own precision or in fewer bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.kernels.products import PANEL, FloatKind
from sagetext.engine.kernels.quantized import BLOCK, BLOCK_BYTES, IntegerKind
from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import Layer, Linear

# The bytes that 32 inputs take in one panel.
BYTES_PER_BLOCK = {"float32": 4096, "bfloat16": 2048, "float16": 2048, **BLOCK_BYTES}
# numpy has no bfloat16, so a table of those holds their bits.
TABLE_KINDS: dict[str, FloatKind] = {
    "float32": "float32",
    "uint16": "bfloat16",
    "float16": "float16",
}

# The rows or columns that are converted at once, which bounds the memory for a large head.
_CHUNK = 4096
_LARGEST_BLOCK_SCALE = 32767


@dataclass(frozen=True)
class Packed:
    kind: str
    inputs: int
    outputs: int
    # A row of bytes for each panel.
    weights: NDArray[np.uint8]
    bias: Floats
    # For integers, what each column's block scales are multiplied by.
    scales: Floats | None = None


def padded(size: int) -> int:
    return size + -size % PANEL


def narrowest(array: Floats) -> NDArray[Any]:
    """The same numbers in 16 bits, if that changes none of them."""
    chunks = [array[start : start + _CHUNK] for start in range(0, len(array), _CHUNK)]
    if not any((chunk.view(np.uint32) & 0xFFFF).any() for chunk in chunks):
        return np.concatenate([(chunk.view(np.uint32) >> 16).astype(np.uint16) for chunk in chunks])
    with np.errstate(over="ignore"):
        if all(np.array_equal(chunk.astype(np.float16), chunk) for chunk in chunks):
            return array.astype(np.float16)
    return array


def pack_floats(linear: Linear) -> Packed:
    weight = narrowest(linear.weight)
    kind = TABLE_KINDS[weight.dtype.name]
    weight = np.pad(weight, [(0, -size % PANEL) for size in weight.shape])
    together = 2 if kind == "bfloat16" else 1
    panels = weight.reshape(-1, together, weight.shape[1] // PANEL, PANEL).transpose(2, 0, 3, 1)
    return _packed(
        kind, linear, np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)
    )


def pack_integers(linear: Linear, kind: IntegerKind = "int8") -> Packed:
    starts = range(0, linear.weight.shape[1], _CHUNK)
    parts = (_round(linear.weight[:, start : start + _CHUNK], kind) for start in starts)
    weights, scales = zip(*parts, strict=True)
    return _packed(kind, linear, np.concatenate(weights), np.concatenate(scales))


def pack_layer(layer: Layer[Linear], pack: Callable[[Linear], Packed]) -> Layer[Packed]:
    fields: dict[str, Any] = {
        name: pack(each) if isinstance(each, Linear) else each for name, each in vars(layer).items()
    }
    return Layer(**fields)


def _packed(
    kind: str, linear: Linear, weights: NDArray[np.uint8], scales: Floats | None = None
) -> Packed:
    inputs, outputs = linear.weight.shape
    bias = np.zeros(padded(outputs), np.float32)
    bias[:outputs] = 0 if linear.bias is None else linear.bias
    return Packed(kind, inputs, outputs, weights, bias, scales)


def _round(weight: Floats, kind: IntegerKind) -> tuple[NDArray[np.uint8], Floats]:
    """The panels of these columns, and each column's scale."""
    weight = np.pad(weight, [(0, -size % PANEL) for size in weight.shape])
    blocks = weight.reshape(-1, BLOCK, weight.shape[1])
    half = 128 if kind == "int8" else 8
    high, low = blocks.max(axis=1), blocks.min(axis=1)
    # There is one more level below zero than above, so the largest weight is put there.
    wanted = np.where(high > -low, high, low) / -half
    column_scales = np.maximum(np.abs(wanted).max(axis=0), 1e-30) / _LARGEST_BLOCK_SCALE
    block_scales = np.rint(wanted / column_scales)
    block_scales[block_scales == 0] = 1
    levels = np.rint(blocks / (block_scales * column_scales)[:, None]) + half
    # As [block, group of four inputs, panel, column, input].
    fours = (
        levels.clip(0, 2 * half - 1)
        .astype(np.uint8)
        .reshape(len(blocks), -1, 4, weight.shape[1] // PANEL, PANEL)
    )
    fours = fours.transpose(0, 1, 3, 4, 2)
    if kind == "int4":
        fours = fours[:, ::2] << 4 | fours[:, 1::2]
    by_panel = fours.transpose(2, 0, 1, 3, 4).reshape(fours.shape[2], len(blocks), -1)
    scales = block_scales.astype("<i2").reshape(len(blocks), -1, PANEL).swapaxes(0, 1)
    panels = np.concatenate([np.ascontiguousarray(scales).view(np.uint8), by_panel], axis=2)
    # The kernel reads 4-bit weights as the high halves of bytes, so they seem 16 times as large.
    return panels.reshape(len(panels), -1), np.asarray(column_scales * (half / 128), np.float32)
