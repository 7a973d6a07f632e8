"""The parts of a step that treat each row alone: embeddings, norms, activations and true scores."""

from typing import Literal

from sagetext.engine.kernels.arithmetic import activation, float_bytes, stored_float
from sagetext.engine.kernels.language import (
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Kernel,
    share,
    span,
    tiles,
    when,
)
from sagetext.engine.kernels.products import FloatKind
from sagetext.engine.kernels.values import (
    F32,
    Emitting,
    Matrix,
    Pointer,
    Value,
    Variable,
    intrinsic,
    smaller,
    vector,
    where,
)

Activation = Literal["tanh_gelu", "gelu", "relu", "silu"]

# `score` takes this many tokens at once, so that each load of a row serves several sums.
_TOKENS = 4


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
    row_bytes = width * float_bytes(kind)
    for group in share((count + (_TOKENS - 1)) // _TOKENS, task, tasks):
        # The last group is filled by repeating the last token.
        places = [smaller(group * _TOKENS + n, count - 1) for n in range(2 * _TOKENS)]
        places, later = places[:_TOKENS], [table + ids[n] * row_bytes for n in places[_TOKENS:]]
        tokens = [table + ids[n] * row_bytes for n in places]
        for first, size in tiles(0, rows, dot_rows()):
            sources = [hidden[first + row] for row in range(size)]
            for row, totals in enumerate(dot_products(kind, sources, tokens, later, width)):
                for place, total in zip(places, totals, strict=True):
                    target[(first + row) * count + place] = total


def dot_rows() -> int:
    """How many sources of `dot_products` have room for their sums in the registers."""
    return Emitting.processor.tile_rows // 2


def dot_products(
    kind: str, sources: list[Pointer], tokens: list[Pointer], later: list[Pointer], width: Value
) -> list[list[Variable]]:
    """Each source with each token, while the `later` tokens are prefetched.

    Every sum has the same order, so a score does not depend on what it is computed with.
    """
    lanes, weight_bytes = Emitting.processor.lanes, float_bytes(kind)
    whole = width - width % lanes
    vectors = [[Variable(0, vector(F32, lanes)) for _ in tokens] for _ in sources]
    for i in span(0, whole, lanes, plain=True):
        for token in later:
            (token + i * weight_bytes).prefetch()
        weights = [stored_float(kind, token, i, lanes) for token in tokens]
        for source, totals in zip(sources, vectors, strict=True):
            _add_products(totals, weights, source.load(i, lanes))
    sums = [[Variable(total.sum_of_lanes()) for total in totals] for totals in vectors]
    for i in span(whole, width, plain=True):
        weights = [stored_float(kind, token, i) for token in tokens]
        for source, totals in zip(sources, sums, strict=True):
            _add_products(totals, weights, source[i])
    return sums


def _add_products(totals: list[Variable], weights: list[Value], value: Value) -> None:
    for total, weight in zip(totals, weights, strict=True):
        total.set(intrinsic("llvm.fmuladd", weight, value, total))
