"""The parts of a step that treat each row alone: embeddings, norms, activations and true scores."""

from typing import Literal

from sagetext.engine.kernels.arithmetic import activation, stored_float
from sagetext.engine.kernels.language import (
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Kernel,
    share,
    span,
    when,
)
from sagetext.engine.kernels.products import CACHE_LINE, FloatKind
from sagetext.engine.kernels.values import F32, Matrix, Variable, intrinsic, smaller, where

Activation = Literal["tanh_gelu", "gelu", "relu", "silu"]

# `score` prefetches the row of the token this far down its list.
_TOKENS_AHEAD = 3


@Kernel
def embed(
    kind: FloatKind,
    task: Int,
    tasks: Int,
    rows: Int,
    ids: Ints,
    table: Bytes,
    width: Int,
    scale: Float,
    target: Matrix,
    adds: Int,
) -> None:
    """A row whose id is negative is left as it is."""
    for row in share(rows, task, tasks):
        start, place = ids[row] * width, target[row]
        with when(start >= 0):
            for i in span(0, width):
                place[i] = stored_float(kind, table, start + i) * scale + where(
                    adds > 0, place[i], 0
                )


@Kernel
def normalize(
    task: Int,
    tasks: Int,
    rows: Int,
    source: Matrix,
    width: Int,
    weights: Matrix,
    centres: Int,
    epsilon: Float,
    target: Matrix,
    adds: Int,
) -> None:
    for row in share(rows, task, tasks):
        normalize_one(source[row], width, weights, centres, epsilon, target[row], adds)


@Kernel
def normalize_one(
    source: Floats,
    width: Int,
    weights: Matrix,
    centres: Int,
    epsilon: Float,
    target: Floats,
    adds: Int,
) -> None:
    """LayerNorm if it `centres`, and otherwise RMSNorm. `weights` is the scale over the shift."""
    total, squares = Variable(0.0), Variable(0.0)
    with when(centres > 0):
        for i in span(0, width):
            total.add_in_any_order(source[i])
    mean = total / width.to(F32)
    for i in span(0, width):
        squares.add_in_any_order((source[i] - mean) * (source[i] - mean))
    factor = 1 / intrinsic("llvm.sqrt", squares / width.to(F32) + epsilon)
    for i in span(0, width):
        normal = (source[i] - mean) * factor * weights[0][i] + weights[1][i]
        target[i] = normal + where(adds > 0, target[i], 0)


@Kernel
def activate(
    kind: Activation,
    task: Int,
    tasks: Int,
    rows: Int,
    source: Matrix,
    width: Int,
    gated: Int,
    target: Matrix,
) -> None:
    """If it is `gated`, the next `width` columns of the source multiply the result."""
    for row in share(rows, task, tasks):
        values, place = source[row], target[row]
        for i in span(0, width):
            place[i] = activation(kind, values[i])
        with when(gated > 0):
            for i in span(0, width):
                place[i] = place[i] * values[width + i]


@Kernel
def begin_estimate(
    task: Int,
    tasks: Int,
    rows: Int,
    hidden: Matrix,
    width: Int,
    smoothing: Matrix,
    smoothed: Matrix,
    estimates: Matrix,
) -> None:
    """Smooths the small head's input, and fills the estimates with the score that all share.

    `smoothing` holds the input's mean, its multiplier, and the mean row of the head.
    """
    for row in share(rows, task, tasks):
        shared, values = Variable(0.0), hidden[row]
        for i in span(0, width):
            shared.add_in_any_order(values[i] * smoothing[2][i])
        for i in span(0, width):
            smoothed[row][i] = (values[i] - smoothing[0][i]) * smoothing[1][i]
        for i in span(0, estimates.stride):
            estimates[row][i] = shared


@Kernel
def score(
    kind: FloatKind,
    task: Int,
    tasks: Int,
    rows: Int,
    hidden: Matrix,
    count: Int,
    ids: Ints,
    table: Bytes,
    width: Int,
    target: Floats,
) -> None:
    """The true scores of `count` tokens for each row, from the rows of the head's table."""
    row_bytes = width * (4 if kind == "float32" else 2)
    for n in share(count, task, tasks):
        later = table + ids[smaller(n + _TOKENS_AHEAD, count - 1)] * row_bytes
        for line in span(0, row_bytes, CACHE_LINE, plain=True):
            (later + line).prefetch()
        start = ids[n] * width
        for row in span(0, rows, plain=True):
            total, values = Variable(0.0), hidden[row]
            for i in span(0, width, interleave=4):
                total.add_in_any_order(stored_float(kind, table, start + i) * values[i])
            target[row * count + n] = total
