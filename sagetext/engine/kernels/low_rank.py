"""Adds each row's own LoRA update to a product: down to a few numbers, and up again.

A run is a stretch of rows that have one adapter. Every sum has the same order whatever the runs
are, so a row's result does not depend on its neighbours.
"""

from collections.abc import Iterator
from typing import get_args

from sagetext.engine.kernels.arithmetic import float_bytes, stored_float
from sagetext.engine.kernels.language import Int, Ints, Kernel, share_bounds, span, tiles, when
from sagetext.engine.kernels.products import AHEAD, PANEL, FloatKind, prefetch_lines
from sagetext.engine.kernels.rowwise import dot_products, dot_rows
from sagetext.engine.kernels.values import (
    F32,
    I64,
    Emitting,
    Matrix,
    Pointer,
    Value,
    Variable,
    either,
    intrinsic,
    smaller,
    vector,
)

KINDS: tuple[FloatKind, ...] = get_args(FloatKind)
# A run is its first row, its end, the address of its adapter's table, and its index in KINDS.
RUN_WORDS = 4
# A table has this many parts for each product, such as the queries, the keys and the values.
PARTS = 3
# The words of a part, whose rank is 0 where there is none. The first two are addresses, SCALE is a
# float, and SLOT is where its numbers lie in a row of `reduced`.
DOWN, UP, RANK, SLOT, COLUMN, OUTPUTS, SCALE, PART_WORDS = 0, 1, 2, 3, 4, 5, 6, 8

# Going down takes this many ranks at once, so that each load of a row serves several sums.
_RANKS = 4
# The rows of a prompt that stay in the L2 cache while an adapter's matrices pass.
_CHUNK_ROWS = 24


@Kernel
def reduce_rows(
    task: Int,
    tasks: Int,
    rows: Int,
    count: Int,
    runs: Ints,
    product: Int,
    source: Matrix,
    inputs: Int,
    reduced: Matrix,
) -> None:
    """reduced = scale * source @ down, for each of `count` runs. Tasks divide the ranks."""
    for kind, first, end, part, following in _parts(rows, count, runs, product):
        rank, row_bytes = part[RANK], inputs * float_bytes(kind)
        start, stop = share_bounds((rank + (_RANKS - 1)) // _RANKS, task, tasks)
        after, _ = share_bounds((following[RANK] + (_RANKS - 1)) // _RANKS, task, tasks)
        down, scale = (part + DOWN).follow(), (part + SCALE).view(F32)[0]
        for chunk in span(first, end, _CHUNK_ROWS, plain=True):
            for group in span(start, stop, plain=True):
                # The last group is filled by repeating the last rank.
                ranks = [smaller(group * _RANKS + n, rank - 1) for n in range(_RANKS)]
                ahead = either(
                    group + 1 < stop,
                    down + (group + 1) * _RANKS * row_bytes,
                    (following + DOWN).follow() + after * _RANKS * row_bytes,
                )
                weights = [down + n * row_bytes for n in ranks]
                later = [ahead + row_bytes * n for n in range(_RANKS)]
                for at, size in tiles(chunk, smaller(chunk + _CHUNK_ROWS, end), dot_rows()):
                    tile = [at + n for n in range(size)]
                    sums = dot_products(kind, [source[r] for r in tile], weights, later, inputs)
                    for row, totals in zip(tile, sums, strict=True):
                        for n, total in zip(ranks, totals, strict=True):
                            reduced[row][part[SLOT] + n] = total * scale


@Kernel
def expand_rows(
    task: Int,
    tasks: Int,
    rows: Int,
    count: Int,
    runs: Ints,
    product: Int,
    reduced: Matrix,
    target: Matrix,
) -> None:
    """target += reduced @ up, for each of `count` runs. Tasks divide the panels."""
    for kind, first, end, part, following in _parts(rows, count, runs, product):
        rank, outputs, up = part[RANK], part[OUTPUTS], (part + UP).follow()
        panel_bytes = rank * (PANEL * float_bytes(kind))
        start, stop = share_bounds((outputs + (PANEL - 1)) // PANEL, task, tasks)
        after, _ = share_bounds((following[OUTPUTS] + (PANEL - 1)) // PANEL, task, tasks)
        next_up = (following + UP).follow() + after * following[RANK] * (PANEL * float_bytes(kind))
        lead = (panel_bytes + (AHEAD - 1)) // panel_bytes
        for chunk in span(first, end, _CHUNK_ROWS, plain=True):
            for panel in span(start, stop, plain=True):
                ahead = either(
                    panel + lead < stop,
                    up + (panel + lead) * panel_bytes,
                    next_up + (panel + lead - stop) * panel_bytes,
                )
                weights, columns = up + panel * panel_bytes, outputs - panel * PANEL
                for row in span(chunk, smaller(chunk + _CHUNK_ROWS, end), plain=True):
                    values = reduced[row] + part[SLOT]
                    place = target[row] + (part[COLUMN] + panel * PANEL)
                    with when(columns >= PANEL):
                        _add_panel(kind, values, rank, weights, ahead, place)
                    with when(columns < PANEL):
                        _add_columns(kind, values, rank, weights, columns, place)


def _parts(
    rows: Value, count: Value, runs: Pointer, product: Value
) -> Iterator[tuple[str, Value, Value, Pointer, Pointer]]:
    """A loop over each run's parts. Gives a kind, the rows, the part, and the part to prefetch."""

    def first_part(run: Pointer) -> Pointer:
        return (run + 2).follow(I64) + product * (PARTS * PART_WORDS)

    for number in span(0, count, plain=True):
        run = runs + number * RUN_WORDS
        next_run = runs + smaller(number + 1, count - 1) * RUN_WORDS
        for n in span(0, PARTS, plain=True):
            part = first_part(run) + n * PART_WORDS
            sibling = first_part(run) + smaller(n + 1, PARTS - 1) * PART_WORDS
            following = either((n + 1 < PARTS) & (sibling[RANK] > 0), sibling, first_part(next_run))
            for index, kind in enumerate(KINDS):
                with when((part[RANK] > 0) & run[3].equals(index)):
                    yield kind, run[0], smaller(run[1], rows), part, following


def _add_panel(
    kind: str, values: Pointer, rank: Value, weights: Pointer, ahead: Pointer, place: Pointer
) -> None:
    lanes, step = Emitting.processor.lanes, PANEL * float_bytes(kind)
    totals = {offset: Variable(0, vector(F32, lanes)) for offset in range(0, PANEL, lanes)}
    for n in span(0, rank, plain=True):
        prefetch_lines(ahead + n * step, step)
        for offset, total in totals.items():
            weight = stored_float(kind, weights, n * PANEL + offset, lanes)
            total.set(intrinsic("llvm.fmuladd", weight, values[n], total))
    for offset, total in totals.items():
        place[offset] = place.load(offset, lanes) + total


def _add_columns(
    kind: str, values: Pointer, rank: Value, weights: Pointer, columns: Value, place: Pointer
) -> None:
    """The rest of this panel belongs to the next part, which another task may be writing."""
    for column in span(0, columns, plain=True):
        total = Variable(0.0)
        for n in span(0, rank, plain=True):
            total += stored_float(kind, weights, n * PANEL + column) * values[n]
        place[column] = place[column] + total
