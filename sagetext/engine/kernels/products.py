"""Matrix products with weights in 32 or 16 bits, and fp32 arithmetic.

The weights lie in panels of 32 columns, in the order that they are read, so each thread streams its
panels from memory once. Every sum runs over the inputs in order, however many rows there are, so a
row's result does not depend on its neighbours.
"""

import itertools
from typing import Literal

from sagetext.engine.kernels.arithmetic import widen
from sagetext.engine.kernels.language import Bytes, Floats, Int, Kernel, share, span, tiles, when
from sagetext.engine.kernels.values import (
    F32,
    I16,
    I32,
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

FloatKind = Literal["float32", "bfloat16", "float16"]

PANEL = 32
CACHE_LINE = 64
# How far ahead of its reads a kernel prefetches, in bytes.
AHEAD = 4096
# The rows whose sums a task keeps at once. Their inputs stay in the L2 cache while all of the
# task's panels pass, and a longer prompt reads the panels again.
SUM_ROWS = 48
# A step of the inner loop reads two cache lines: one input's weights in 32 bits, or two inputs'.
STEP_BYTES = 2 * CACHE_LINE
# A few passes over a panel take it in chunks that stay in the L1 cache. With more tiles than this
# the arithmetic is the limit, and storing the sums between chunks would only add to it.
_CHUNK_STEPS, _FEW_TILES = 32, 3


@Kernel
def float_product(
    kind: FloatKind,
    task: Int,
    tasks: Int,
    rows: Int,
    source: Matrix,
    weights: Bytes,
    inputs: Int,
    panels: Int,
    bias: Floats,
    target: Matrix,
    adds: Int,
    sums: Matrix,
) -> None:
    """target = source @ weights + bias, or with `adds`, target += that."""
    sums = sums.corner(task * SUM_ROWS)
    steps = inputs // _depth(kind)
    for first in span(0, rows, SUM_ROWS, plain=True):
        count = smaller(rows - first, SUM_ROWS)
        for panel in share(panels, task, tasks):
            its_weights = weights + panel * steps * STEP_BYTES
            multiply_panel(kind, count, source.corner(first), its_weights, STEP_BYTES, steps, sums)
            for row in span(0, count, plain=True):
                result = sums[row].load(0, PANEL) + bias.load(panel * PANEL, PANEL)
                write_result(result, target[first + row] + panel * PANEL, adds)


def prefetch_lines(start: Pointer, size: int) -> None:
    for line in range(0, size, CACHE_LINE):
        (start + line).prefetch()


def write_result(result: Value, place: Pointer, adds: Value) -> None:
    total = Variable(result)
    with when(adds > 0):
        total += place.load(0, PANEL)
    place[0] = total


@Kernel
def multiply_panel(
    kind: FloatKind,
    rows: Int,
    source: Matrix,
    weights: Bytes,
    stride: Int,
    steps: Int,
    sums: Matrix,
) -> None:
    """sums = source @ one panel, whose steps are `stride` bytes apart."""
    most = Emitting.processor.tile_rows
    tile_count = (rows + (most - 1)) // most
    most_in_one_pass = sum(_columns(size) == PANEL for size in range(1, most + 1))
    several_passes = rows > most_in_one_pass
    chunk = where(several_passes & (tile_count <= _FEW_TILES), smaller(steps, _CHUNK_STEPS), steps)
    for start in span(0, steps, chunk, plain=True):
        length, its_weights = smaller(steps - start, chunk), weights + start * stride
        inputs = source.corner(0, start * _depth(kind))
        for tile in span(0, tile_count, plain=True):
            first = rows * tile // tile_count
            count = rows * (tile + 1) // tile_count - first
            # Each pass prefetches its part of the next chunk, so that memory is never idle.
            pace = stride // tile_count
            ahead = its_weights + where(several_passes, length * (stride + tile * pace), AHEAD)
            for size in range(1, most + 1):
                with when(count.equals(size)):
                    _tile(
                        kind,
                        [inputs[first + row] for row in range(size)],
                        its_weights,
                        stride,
                        length,
                        ahead,
                        pace,
                        sums.corner(first),
                        adds=start > 0,
                    )


def _depth(kind: str) -> int:
    """The inputs in one step."""
    return 1 if kind == "float32" else 2


def _columns(rows: int) -> int:
    """The columns of a panel whose sums fit in the registers at once, for this many rows."""
    lanes, most = Emitting.processor.lanes, Emitting.processor.tile_rows
    columns = 2 * lanes
    while columns < PANEL and 2 * columns * rows <= 2 * lanes * most * 2 // 3:
        columns *= 2
    return columns


def _tile(
    kind: str,
    inputs: list[Pointer],
    weights: Pointer,
    stride: Value,
    steps: Value,
    ahead: Pointer,
    pace: Value,
    sums: Matrix,
    *,
    adds: Value,
) -> None:
    """Keeps the sums in registers. Where a panel's do not fit, it takes the columns in passes."""
    lanes, depth, columns = Emitting.processor.lanes, _depth(kind), _columns(len(inputs))
    passes, offsets = PANEL // columns, range(0, columns, lanes)
    # With narrow vectors and nothing to widen, the loop's own instructions would be the limit.
    unrolled = 2 if kind == "float32" and lanes < 16 else 1
    pace = pace // passes
    for number in span(0, passes, plain=True):
        column, its_part = number * columns, ahead + number * steps * pace
        totals = [[Variable(0, vector(F32, lanes)) for _ in offsets] for _ in inputs]
        with when(adds):
            for row, its_totals in enumerate(totals):
                for offset, total in zip(offsets, its_totals, strict=True):
                    total.set(sums[row].load(column + offset, lanes))
        for step, count in tiles(0, steps, unrolled):
            prefetch_lines(its_part + step * pace, count * STEP_BYTES // passes)
            for n, part in itertools.product(range(count), range(depth)):
                at = weights + (step + n) * stride
                loaded = [_weights(kind, at, part, column + each, lanes) for each in offsets]
                for values, its_totals in zip(inputs, totals, strict=True):
                    value = (values + step * depth)[n * depth + part]
                    for weight, total in zip(loaded, its_totals, strict=True):
                        total.set(intrinsic("llvm.fmuladd", weight, value, total))
        for row, its_totals in enumerate(totals):
            for offset, total in zip(offsets, its_totals, strict=True):
                sums[row][column + offset] = total


def _weights(kind: str, step: Pointer, part: int, column: Value, lanes: int) -> Value:
    if kind == "float32":
        return step.view(F32).load(column, lanes)
    if kind == "float16":
        return widen(kind, step.view(I16).load(column + part * PANEL, lanes))
    # A bfloat16 is the top half of a float. Two inputs' weights share a word, so each takes one
    # shift or one mask.
    pairs = step.view(I32).load(column, lanes)
    return (pairs & ~0xFFFF if part else pairs << 16).view(F32)
