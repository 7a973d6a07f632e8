"""Matrix products with weights in 8 or 4 bits, and integer dot products.

Weights and activations both have a scale for each block of 32 inputs. A block of one panel is its
columns' scales as 16-bit integers, and then its weights as unsigned bytes, with the weights of four
inputs side by side in each word. In 4 bits, a byte's high half comes four inputs before its low.
"""

from typing import Literal

from sagetext.engine.kernels.arithmetic import ROUNDER
from sagetext.engine.kernels.language import Bytes, Floats, Int, Kernel, share, span, when
from sagetext.engine.kernels.products import AHEAD, PANEL, SUM_ROWS, prefetch_lines, write_result
from sagetext.engine.kernels.values import (
    F32,
    I8,
    I16,
    I32,
    Emitting,
    Matrix,
    Operand,
    Pointer,
    Value,
    Variable,
    as_type,
    call,
    intrinsic,
    larger,
    smaller,
    vector,
)

IntegerKind = Literal["int8", "int4"]

BLOCK = 32
_SCALE_BYTES = 2 * PANEL
BLOCK_BYTES = {"int8": _SCALE_BYTES + BLOCK * PANEL, "int4": _SCALE_BYTES + BLOCK * PANEL // 2}
# A block of one row's activations is its scale, a correction for the weights being unsigned, and
# room for 32 values in 16 bits. The rows of one block lie together.
ACTIVATION_WORDS = 2 + BLOCK // 2
# The words that hold one column's weights in a block.
_WORDS = {"int8": BLOCK // 4, "int4": BLOCK // 8}
_TILE_ROWS = 4
_PAIR_DOTS = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse2": "llvm.x86.sse2.pmadd.wd",
}


@Kernel
def quantize(task: Int, tasks: Int, rows: Int, source: Matrix, blocks: Int, target: Floats) -> None:
    for row in share(rows, task, tasks):
        for block in span(0, blocks, plain=True):
            values = source[row].load(block * BLOCK, BLOCK)
            # As integers, the bits of positive floats are in the same order as the floats.
            peak = call(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, abs(values).view(I32))
            scale = larger(peak.view(F32), 1e-30) * (1 / 127)
            levels = (values * (1 / scale) + ROUNDER).view(I32).to(I8)
            place = target + (block * rows + row) * ACTIVATION_WORDS
            place[0] = scale
            place[1] = call(f"llvm.vector.reduce.add.v{BLOCK}i32", I32, levels.to(I32)) * -128
            if not Emitting.processor.byte_dot:
                # Each four become two pairs, to meet the weights' even and odd bytes.
                order = [start + n for start in range(0, BLOCK, 4) for n in (0, 2, 1, 3)]
                levels = levels.pick(order).to(I16)
            place[2] = levels


@Kernel
def integer_product(
    kind: IntegerKind,
    task: Int,
    tasks: Int,
    rows: Int,
    source: Floats,
    weights: Bytes,
    blocks: Int,
    panels: Int,
    scales: Floats,
    bias: Floats,
    target: Matrix,
    adds: Int,
    sums: Matrix,
) -> None:
    """As `float_product`. `source` is from `quantize`, and `scales` has one for each column."""
    sums = sums.corner(task * SUM_ROWS)
    add_block = _add_block if Emitting.processor.byte_dot else _add_block_in_tiles
    for panel in share(panels, task, tasks):
        for first in span(0, rows, SUM_ROWS, plain=True):
            count = smaller(rows - first, SUM_ROWS)
            for row in span(0, count, plain=True):
                sums[row][0] = as_type(0, vector(F32, PANEL))
            for block in span(0, blocks, plain=True):
                stored = weights + (panel * blocks + block) * BLOCK_BYTES[kind]
                activations = source + (block * rows + first) * ACTIVATION_WORDS
                add_block(kind, stored, activations, count, sums)
            for row in span(0, count, plain=True):
                result = sums[row].load(0, PANEL) * scales.load(panel * PANEL, PANEL)
                result += bias.load(panel * PANEL, PANEL)
                write_result(result, target[first + row] + panel * PANEL, adds)


def _add_block(kind: str, stored: Pointer, activations: Pointer, rows: Value, sums: Matrix) -> None:
    """Unpacks two vectors' columns of the block once, and then uses them for every row."""
    processor = Emitting.processor
    lanes = processor.lanes
    prefetch_lines(stored + AHEAD, BLOCK_BYTES[kind])
    for start in span(0, PANEL, 2 * lanes, plain=True):
        columns = start, start + lanes
        scales = [stored.view(I16).load(column, lanes).to(F32) for column in columns]
        weights = [
            [each for n in range(_WORDS[kind]) for each in _unpack(kind, stored, n, column)]
            for column in columns
        ]
        for row in span(0, rows, plain=True):
            block = activations + row * ACTIVATION_WORDS
            words = block.view(I32)
            correction = 0 if processor.byte_dot == "sdot" else words[1]
            totals = [as_type(correction, vector(I32, lanes)) for _ in columns]
            for n, operands in enumerate(zip(*weights, strict=True)):
                values = as_type(words[2 + n], vector(I32, lanes))
                totals = [
                    _dot(total, weight, values)
                    for total, weight in zip(totals, operands, strict=True)
                ]
            for column, scale, total in zip(columns, scales, totals, strict=True):
                _add_scaled(total, scale * block[0], sums[row] + column)


def _add_block_in_tiles(
    kind: str, stored: Pointer, activations: Pointer, rows: Value, sums: Matrix
) -> None:
    """Widened to 16 bits, the weights do not fit in the registers, so a few rows' totals do."""
    for first in span(0, rows, _TILE_ROWS, plain=True):
        count = smaller(rows - first, _TILE_ROWS)
        for size in range(1, _TILE_ROWS + 1):
            with when(count.equals(size)):
                blocks = [activations + (first + row) * ACTIVATION_WORDS for row in range(size)]
                _add_tile(kind, stored, blocks, sums.corner(first))


def _add_tile(kind: str, stored: Pointer, blocks: list[Pointer], sums: Matrix) -> None:
    lanes = Emitting.processor.lanes
    width = min(PANEL, lanes * (4 if len(blocks) == 1 else 2))
    prefetch_lines(stored + AHEAD, _SCALE_BYTES)
    for start in span(0, PANEL, width, plain=True):
        columns = [start + offset for offset in range(0, width, lanes)]
        totals = [
            [Variable(block.view(I32)[1], vector(I32, lanes)) for _ in columns] for block in blocks
        ]
        for word in span(0, _WORDS[kind], plain=True):
            # Prefetches that are spread among the arithmetic stall it less than a burst does.
            words_read = start * _WORDS[kind] + word * width
            prefetch_lines(stored + (AHEAD + _SCALE_BYTES) + words_read * 4, width * 4)
            weights = [_unpack(kind, stored, word, column) for column in columns]
            for n, operands in enumerate(zip(*weights, strict=True)):
                for block, its_totals in zip(blocks, totals, strict=True):
                    pair = (block.view(I32) + word * len(weights[0]))[2 + n]
                    for total, weight in zip(its_totals, operands, strict=True):
                        total.set(_fenced(_dot(total, weight, as_type(pair, vector(I32, lanes)))))
        for n, column in enumerate(columns):
            scale = stored.view(I16).load(column, lanes).to(F32)
            for row, block in enumerate(blocks):
                _add_scaled(totals[row][n], scale * block[0], sums[row] + column)


def _fenced(total: Value) -> Value:
    """Stops LLVM from regrouping the additions, which would take more registers than there are."""
    return intrinsic("llvm.arithmetic.fence", total.view(F32)).view(I32)


def _add_scaled(total: Value, scale: Value, place: Pointer) -> None:
    place[0] = place.load(0, Emitting.processor.lanes) + total.to(F32) * scale


def _unpack(kind: str, stored: Pointer, word: Operand, column: Value) -> list[Value]:
    """One word of each column in a vector, as the operands of this processor's dot product."""
    processor = Emitting.processor
    packed = ((stored + _SCALE_BYTES).view(I32) + column).load(word * PANEL, processor.lanes)
    fours = [packed] if kind == "int8" else [(packed << shift) & ~0x0F0F0F0F for shift in (0, 4)]
    if processor.byte_dot == "sdot":
        return [each ^ ~0x7F7F7F7F for each in fours]
    if processor.byte_dot == "vnni":
        return fours
    pairs = [each.view(I16) for each in fours]
    return [half.view(I32) for each in pairs for half in (each & 0xFF, each >> 8)]


def _dot(total: Value, weights: Value, values: Value) -> Value:
    """Adds to each word of `total` the dot product of the numbers in that word of the others."""
    processor = Emitting.processor
    if processor.byte_dot:
        name = {"vnni": "x86.avx512.vpdpbusd.512", "sdot": "aarch64.neon.sdot.v4i32.v16i8"}
        operands = total, weights.view(I8), values.view(I8)
        return call(f"llvm.{name[processor.byte_dot]}", total.type, *operands)
    weights, values = weights.view(I16), values.view(I16)
    if processor.name in _PAIR_DOTS:
        return total + call(_PAIR_DOTS[processor.name], total.type, weights, values)
    products = (weights * values).to(I32)
    return total + products.pick(range(0, 8, 2)) + products.pick(range(1, 8, 2))
