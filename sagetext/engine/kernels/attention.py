"""Attention over the paged KV cache, for rows that may each belong to any sequence and position.

In a page, one head holds its keys with the positions side by side, and then its values by position.
So both halves of attention are matrix products, 32 columns at a time.

A context is read in segments that start at fixed positions. Each gives a partial result, and those
are merged in order. So any thread may take any segment, and no bit of the result changes.
"""

# Each loop's Python runs once, so a function defined inside one cannot see a later value.
# ruff: noqa: B023

from typing import Literal

from sagetext.engine.kernels.arithmetic import exp, float_bytes, highest, widen
from sagetext.engine.kernels.language import (
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Kernel,
    as_long_as,
    share,
    span,
    when,
)
from sagetext.engine.kernels.products import prefetch_lines
from sagetext.engine.kernels.rowwise import normalize_one
from sagetext.engine.kernels.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitting,
    Matrix,
    Pointer,
    Value,
    Variable,
    either,
    intrinsic,
    larger,
    smaller,
    vector,
    where,
)
from sagetext.engine.pages import PAGE

CacheKind = Literal["float32", "float16"]

# The positions in a page, which are also the columns of one product.
COLUMNS = PAGE
SEGMENT = 8 * COLUMNS
# The queries that share one reading of a head's keys and values.
QUERIES = 24
# The partial results that a step may share among threads. Past these, a task reads a whole context.
SHARED_PARTIALS = 8192
# A step with more rows than this has enough tiles to keep every thread busy.
_FEW_ROWS = 64
# A partial result is a row: the highest score, the sum of the weights, and the weighted values.
_PEAK, _TOTAL, PARTIAL_VALUES = 0, 1, 16
_LOWEST = -3e38
_LARGEST_FLOAT16 = 65504


@Kernel
def remember(
    kind: CacheKind,
    task: Int,
    tasks: Int,
    rows: Int,
    qkv: Matrix,
    tables: Ints,
    table_starts: Ints,
    positions: Ints,
    heads: Int,
    kv_heads: Int,
    head_size: Int,
    normalizes: Int,
    norms: Matrix,
    epsilon: Float,
    pairs: Int,
    angles: Matrix,
    angle_rows: Ints,
    cache: Matrix,
) -> None:
    """Normalizes and rotates queries and keys in place, and puts keys and values in the cache.

    `norms` holds the queries' scale and shift, and then the keys'. A row of `angles` holds the
    cosines of one position's `pairs` rotations, the sines, and a factor for the queries.
    A row of `cache` is a page, and each row of the step has its page table at its `table_starts`.
    """
    for row in share(rows, task, tasks):
        position, turns = positions[row], angles[angle_rows[row]]
        for head in span(0, heads + kv_heads, plain=True):
            values = qkv[row] + head * head_size
            with when(normalizes > 0):
                weights = norms.corner(smaller(head // heads, 1) * 2)
                normalize_one(values, head_size, weights, 0, epsilon, values, 0)
            factor = where(head < heads, turns[2 * pairs], 1)
            for i in span(0, pairs):
                cosine, sine = turns[i] * factor, turns[pairs + i] * factor
                first, second = values[i], values[pairs + i]
                values[i] = first * cosine - second * sine
                values[pairs + i] = second * cosine + first * sine
        page = _stored(kind, cache[(tables + table_starts[row])[position // COLUMNS]])
        offset, block = position % COLUMNS, COLUMNS * head_size
        for head in span(0, kv_heads, plain=True):
            keys = page + head * 2 * block
            key = qkv[row] + (heads + head) * head_size
            for i in span(0, head_size, plain=True):
                keys[i * COLUMNS + offset] = _narrow(kind, key[i])
            for i in span(0, head_size):
                keys[block + offset * head_size + i] = _narrow(kind, key[kv_heads * head_size + i])


@Kernel
def attend(
    kind: CacheKind,
    task: Int,
    tasks: Int,
    rows: Int,
    qkv: Matrix,
    tables: Ints,
    table_starts: Ints,
    positions: Ints,
    heads: Int,
    kv_heads: Int,
    head_size: Int,
    scale: Float,
    window: Int,
    cache: Matrix,
    scores: Matrix,
    partials: Matrix,
    arrivals: Ints,
    target: Matrix,
) -> None:
    """A tile is a run of queries that share a sequence and a head of the cache.

    The tasks take turns at the tiles' segments, and whichever finishes a tile's last merges them.
    `partials` has the shared rows, and then three tiles' worth for each task.
    """
    scores = scores.corner(task * QUERIES)
    vectors, merged, private = (
        partials.corner(SHARED_PARTIALS + (3 * task + n) * QUERIES) for n in range(3)
    )
    group, shared = heads // kv_heads, Variable(0)
    queries = rows * group
    for kv_head in span(0, kv_heads, plain=True):
        first, turn = Variable(0), Variable(kv_head)
        with as_long_as(lambda: first < queries):
            table, count = table_starts[first // group], Variable(0)
            earliest, end = Variable(positions[first // group]), Variable(0)
            most = smaller(queries - first, QUERIES)

            def in_tile() -> Value:
                row = smaller((first + count) // group, rows - 1)
                return (count < most) & table_starts[row].equals(table)

            with as_long_as(in_tile):
                position = positions[(first + count) // group]
                earliest.set(smaller(earliest, position))
                end.set(larger(end, position + 1))
                count += 1

            def place(matrix: Matrix, n: Value) -> Pointer:
                head = kv_head * group + (first + n) % group
                return matrix[(first + n) // group] + head * head_size

            def read(segment: Value, into: Matrix) -> None:
                low = larger(start, (start // SEGMENT + segment) * SEGMENT)
                high = smaller(end, (low // SEGMENT + 1) * SEGMENT)
                pages = tables + table, cache, kv_head, head_size, low, high
                _score(kind, count, vectors, *pages, scores)
                for n in span(0, count, plain=True):
                    own_end = positions[(first + n) // group] + 1
                    at = low // SEGMENT * SEGMENT
                    seen = (larger(smaller(own_end - by, high), low) - at for by in (window, 0))
                    _weigh(scores[n], low - at, *seen, high - at, into[n])
                _gather(kind, count, scores, *pages, into.corner(0, PARTIAL_VALUES))

            def finish() -> None:
                for n in span(0, count, plain=True):
                    result, factor = place(target, n), 1 / merged[n][_TOTAL]
                    for i in span(0, head_size):
                        result[i] = merged[n][PARTIAL_VALUES + i] * factor

            start = larger(earliest + 1 - window, 0)
            segments = (end - 1) // SEGMENT - start // SEGMENT + 1
            fits = shared + segments * count <= SHARED_PARTIALS
            splits = (rows <= _FEW_ROWS) & (segments > 1) & fits
            parts = where(splits, segments, 1)
            for part in span(0, parts, plain=True):
                with when((turn % tasks).equals(task)):
                    for n in span(0, count, plain=True):
                        query = place(qkv, n)
                        for i in span(0, head_size):
                            vectors[n][i] = query[i] * scale
                    with when(splits):
                        read(part, partials.corner(shared + part * count))
                    with when(_is_last(arrivals + shared, parts)):
                        for segment in span(0, segments, plain=True):
                            with when(splits):
                                its = partials.corner(shared + segment * count)
                                _merge(count, head_size, its, merged, segment)
                            with when(splits ^ 1):
                                read(segment, private)
                                _merge(count, head_size, private, merged, segment)
                        finish()
                turn += kv_heads
            shared += where(splits, segments * count, 0)
            first += count


@Kernel
def _score(
    kind: CacheKind,
    rows: Int,
    queries: Matrix,
    table: Ints,
    cache: Matrix,
    head: Int,
    head_size: Int,
    start: Int,
    end: Int,
    scores: Matrix,
) -> None:
    """The scores of whole pages, from `start` to `end`. Column 0 is the segment's first."""
    block, last = COLUMNS * head_size, (end - 1) // COLUMNS
    first_values = _stored(kind, cache[table[start // COLUMNS]]) + (head * 2 + 1) * block
    for page in span(start // COLUMNS, last + 1, plain=True):
        keys, later = (
            _stored(kind, cache[table[n]]) + head * 2 * block
            for n in (page, smaller(page + 1, last))
        )
        ahead = either(page < last, later, first_values).view(I8)
        sums = scores.corner(0, page * COLUMNS % SEGMENT)
        _multiply(kind, rows, queries, keys.view(I8), COLUMNS, head_size, ahead, sums, 0)


@Kernel
def _weigh(
    scores: Floats, tile_start: Int, start: Int, end: Int, tile_end: Int, partial: Floats
) -> None:
    """Turns the scores from `start` to `end` into weights. The tile's other positions get 0."""
    peak, total = highest(scores, start, end), Variable(0.0)
    for i in span(start, end):
        scores[i] = weight = exp(scores[i] - peak)
        total.add_in_any_order(weight)
    partial[_PEAK], partial[_TOTAL] = peak, total
    for first, last in ((tile_start, start), (end, tile_end)):
        for i in span(first, last):
            scores[i] = 0


@Kernel
def _gather(
    kind: CacheKind,
    rows: Int,
    weights: Matrix,
    table: Ints,
    cache: Matrix,
    head: Int,
    head_size: Int,
    start: Int,
    end: Int,
    sums: Matrix,
) -> None:
    """The weighted sums of the values from `start` to `end`."""
    block, last = COLUMNS * head_size, (end - 1) // COLUMNS
    for page in span(start // COLUMNS, last + 1, plain=True):
        values, later = (
            _stored(kind, cache[table[n]]) + (head * 2 + 1) * block
            for n in (page, smaller(page + 1, last))
        )
        low, high = larger(start, page * COLUMNS), smaller(end, (page + 1) * COLUMNS)
        source, values = weights.corner(0, low % SEGMENT), values + low % COLUMNS * head_size
        # The last columns may run past the head, into sums that nothing reads.
        for at in span(0, head_size, COLUMNS, plain=True):
            its, ahead = (values + at).view(I8), (later + at * COLUMNS).view(I8)
            into = sums.corner(0, at)
            _multiply(kind, rows, source, its, head_size, high - low, ahead, into, low - start)


@Kernel
def _merge(rows: Int, head_size: Int, partials: Matrix, merged: Matrix, earlier: Int) -> None:
    """Adds a segment to those before it. One that a query does not see changes nothing."""
    for row in span(0, rows, plain=True):
        new, old = partials[row], merged[row]
        old_peak = where(earlier > 0, old[_PEAK], _LOWEST)
        old[_PEAK] = peak = larger(old_peak, new[_PEAK])
        kept, added = exp(old_peak - peak), exp(new[_PEAK] - peak)
        for first, last in ((_TOTAL, _TOTAL + 1), (PARTIAL_VALUES, PARTIAL_VALUES + head_size)):
            for i in span(first, last):
                before = where(earlier > 0, old[i], 0) * kept
                old[i] = intrinsic("llvm.fmuladd", new[i], added, before)


@Kernel
def _multiply(
    kind: CacheKind,
    rows: Int,
    source: Matrix,
    block: Bytes,
    stride: Int,
    steps: Int,
    ahead: Bytes,
    sums: Matrix,
    adds: Int,
) -> None:
    """sums = source @ 32 columns of a block, or with `adds`, sums += that.

    Pages lie anywhere, so the caller says what to prefetch: as many numbers, from `ahead` on.
    """
    lanes, most = Emitting.processor.lanes, Emitting.processor.tile_rows
    for first in span(0, rows, most, plain=True):
        for size in range(1, most + 1):
            # A few rows take more columns at once, so that their sums fill the registers.
            columns = min(COLUMNS, 2 * lanes * (2 if 3 * size <= most else 1))
            cells = [(row, at) for row in range(size) for at in range(0, columns, lanes)]
            with when(smaller(rows - first, most).equals(size)):
                for column in span(0, COLUMNS, columns, plain=True):
                    tile, inputs = sums.corner(first, column), source.corner(first)
                    totals = {cell: Variable(0, vector(F32, lanes)) for cell in cells}
                    with when(adds > 0):
                        for (row, at), total in totals.items():
                            total.set(tile[row].load(at, lanes))
                    for step in span(0, steps, plain=True):
                        later = _stored(kind, ahead) + step * COLUMNS
                        prefetch_lines(later.view(I8), COLUMNS * float_bytes(kind))
                        line = _stored(kind, block) + step * stride + column
                        for (row, at), total in totals.items():
                            stored = line.load(at, lanes)
                            stored = stored if kind == "float32" else widen(kind, stored)
                            total.set(intrinsic("llvm.fmuladd", stored, inputs[row][step], total))
                    for (row, at), total in totals.items():
                        tile[row][at] = total


def _is_last(arrivals: Pointer, parts: Value) -> Value:
    """Whether every other part of a tile is done. The last to arrive resets the count."""
    last = Variable(parts.equals(1))
    with when(parts > 1):
        before = Value(Emitting.builder.atomic_rmw("add", arrivals.raw, I64(1), "acq_rel"))
        last.set(before.equals(parts - 1))
        with when(last):
            arrivals[0] = 0
    return last


def _stored(kind: str, place: Pointer) -> Pointer:
    return place.view(F32 if kind == "float32" else I16)


def _narrow(kind: str, number: Value) -> Value:
    """The nearest finite float16, in integer arithmetic, which every processor has."""
    if kind == "float32":
        return number
    # The product has float16's exponent in its low bits, also where that is denormal.
    bits = (smaller(abs(number), _LARGEST_FLOAT16) * 2.0**-112).view(I32)
    return ((bits + 0x1000) >> 13 | (number.view(I32) >> 16) & 0x8000).to(I16)
