"""Attention over the KV cache, for rows that may each belong to any slot and position.

One head of one slot holds its keys in panels of 32 positions, as a product's weights lie, and then
its values by position. So both halves of attention are matrix products.
"""

# Each loop's Python runs once, so a function defined inside one cannot see a later value.
# ruff: noqa: B023

from sagetext.engine.kernels.arithmetic import exp, highest
from sagetext.engine.kernels.language import (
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
from sagetext.engine.kernels.products import PANEL, STEP_BYTES, multiply_panel
from sagetext.engine.kernels.rowwise import normalize_one
from sagetext.engine.kernels.values import I8, Matrix, Pointer, Value, Variable, larger, smaller

# The queries that share one reading of a head's keys and values.
QUERIES = 24


@Kernel
def remember(
    task: Int,
    tasks: Int,
    rows: Int,
    qkv: Matrix,
    slots: Ints,
    positions: Ints,
    heads: Int,
    kv_heads: Int,
    head_size: Int,
    normalizes: Int,
    norms: Matrix,
    epsilon: Float,
    pairs: Int,
    angles: Matrix,
    cache: Matrix,
) -> None:
    """Normalizes and rotates queries and keys in place, and puts keys and values in the cache.

    `norms` holds the queries' scale and shift, and then the keys'. A row of `angles` holds the
    cosines of one position's `pairs` rotations, and then the sines.
    """
    for row in share(rows, task, tasks):
        position = positions[row]
        for head in span(0, heads + kv_heads, plain=True):
            values = qkv[row] + head * head_size
            with when(normalizes > 0):
                weights = norms.corner(smaller(head // heads, 1) * 2)
                normalize_one(values, head_size, weights, 0, epsilon, values, 0)
            for i in span(0, pairs):
                cosine, sine = angles[position][i], angles[position][pairs + i]
                first, second = values[i], values[pairs + i]
                values[i] = first * cosine - second * sine
                values[pairs + i] = second * cosine + first * sine
        for head in span(0, kv_heads, plain=True):
            keys, values = _held(cache, slots[row] * kv_heads + head)
            key = qkv[row] + (heads + head) * head_size
            column = keys + position // PANEL * PANEL * head_size + position % PANEL
            for i in span(0, head_size, plain=True):
                column[i * PANEL] = key[i]
            for i in span(0, head_size):
                values[position * head_size + i] = key[kv_heads * head_size + i]


@Kernel
def attend(
    task: Int,
    tasks: Int,
    rows: Int,
    qkv: Matrix,
    slots: Ints,
    positions: Ints,
    heads: Int,
    kv_heads: Int,
    head_size: Int,
    scale: Float,
    window: Int,
    cache: Matrix,
    vectors: Matrix,
    scores: Matrix,
    target: Matrix,
) -> None:
    """The tasks take turns at tiles: runs of queries that share a slot and a head of the cache."""
    vectors, scores = vectors.corner(task * QUERIES), scores.corner(task * QUERIES)
    group, turn = heads // kv_heads, Variable(0)
    queries = rows * group
    for kv_head in span(0, kv_heads, plain=True):
        first = Variable(0)
        with as_long_as(lambda: first < queries):
            slot, count = slots[first // group], Variable(0)
            earliest, end = Variable(positions[first // group]), Variable(0)
            most = smaller(queries - first, QUERIES)

            def in_tile() -> Value:
                return (count < most) & slots[smaller((first + count) // group, rows - 1)].equals(
                    slot
                )

            with as_long_as(in_tile):
                position = positions[(first + count) // group]
                earliest.set(smaller(earliest, position))
                end.set(larger(end, position + 1))
                count += 1

            def place(matrix: Matrix, n: Value) -> Pointer:
                head = kv_head * group + (first + n) % group
                return matrix[(first + n) // group] + head * head_size

            with when((turn % tasks).equals(task)):
                keys, values = _held(cache, slot * kv_heads + kv_head)
                start = larger(earliest + 1 - window, 0)
                for n in span(0, count, plain=True):
                    query = place(qkv, n)
                    for i in span(0, head_size):
                        vectors[n][i] = query[i] * scale
                for at in span(start // PANEL * PANEL, end, PANEL, plain=True):
                    panel = (keys + at * head_size).view(I8)
                    multiply_panel(
                        "float32",
                        count,
                        vectors,
                        panel,
                        STEP_BYTES,
                        head_size,
                        scores.corner(0, at),
                    )
                for n in span(0, count, plain=True):
                    own_end = positions[(first + n) // group] + 1
                    softmax(scores[n], start, larger(own_end - window, 0), own_end, end)
                # The last panel may run past the head, into sums that nothing reads.
                for at in span(0, head_size, PANEL, plain=True):
                    panel = (values + start * head_size + at).view(I8)
                    weights, sums = scores.corner(0, start), vectors.corner(0, at)
                    multiply_panel(
                        "float32", count, weights, panel, head_size * 4, end - start, sums
                    )
                for n in span(0, count, plain=True):
                    result = place(target, n)
                    for i in span(0, head_size):
                        result[i] = vectors[n][i]
            turn += 1
            first += count


@Kernel
def softmax(scores: Floats, tile_start: Int, start: Int, end: Int, tile_end: Int) -> None:
    """Over the positions from `start` to `end`. The tile's other positions get 0."""
    peak, total = highest(scores, start, end), Variable(0.0)
    for i in span(start, end):
        scores[i] = weight = exp(scores[i] - peak)
        total.add_in_any_order(weight)
    factor = 1 / total
    for i in span(start, end):
        scores[i] = scores[i] * factor
    for first, last in ((tile_start, start), (end, tile_end)):
        for i in span(first, last):
            scores[i] = 0


def _held(cache: Matrix, head: Value) -> tuple[Pointer, Pointer]:
    return cache[head * 2], cache[head * 2 + 1]
