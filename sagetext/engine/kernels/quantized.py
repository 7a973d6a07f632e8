"""Matrix products with weights in 8 or 4 bits, and integer dot products.

Weights and activations both have a scale for each block of 32 inputs. A block of one panel is its
columns' scales as 16-bit integers, and then its weights as unsigned bytes, with the weights of four
inputs side by side in each word. In 4 bits, a byte's high half comes four inputs before its low.
"""

from typing import Literal

from sagetext.engine.kernels.arithmetic import ROUNDER
from sagetext.engine.kernels.language import Bytes, Floats, Int, Kernel, share, span, when
from sagetext.engine.kernels.products import AHEAD, CACHE_LINE, PANEL, SUM_ROWS, write_result
from sagetext.engine.kernels.values import (
    F32,
    I8,
    I16,
    I32,
    Emitting,
    Matrix,
    Pointer,
    Value,
    as_type,
    call,
    larger,
    smaller,
    vector,
)

IntegerKind = Literal["int8", "int4"]

BLOCK = 32
BLOCK_BYTES = {"int8": 2 * PANEL + BLOCK * PANEL, "int4": 2 * PANEL + BLOCK * PANEL // 2}
# A block of one row's activations is its scale, a correction for the weights being unsigned, and
# room for 32 values in 16 bits. The rows of one block lie together.
ACTIVATION_WORDS = 2 + BLOCK // 2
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
    for panel in share(panels, task, tasks):
        for first in span(0, rows, SUM_ROWS, plain=True):
            count = smaller(rows - first, SUM_ROWS)
            for row in span(0, count, plain=True):
                sums[row][0] = as_type(0, vector(F32, PANEL))
            for block in span(0, blocks, plain=True):
                stored = weights + (panel * blocks + block) * BLOCK_BYTES[kind]
                with when(first.equals(0)):
                    for line in range(0, BLOCK_BYTES[kind], CACHE_LINE):
                        (stored + AHEAD + line).prefetch()
                activations = source + (block * rows + first) * ACTIVATION_WORDS
                _add_block(kind, stored, activations, count, sums)
            for row in span(0, count, plain=True):
                result = sums[row].load(0, PANEL) * scales.load(panel * PANEL, PANEL)
                result += bias.load(panel * PANEL, PANEL)
                write_result(result, target[first + row] + panel * PANEL, adds)


def _add_block(kind: str, stored: Pointer, activations: Pointer, rows: Value, sums: Matrix) -> None:
    """Unpacks two vectors' columns of the block once, and then uses them for every row."""
    processor = Emitting.processor
    lanes = processor.lanes
    for start in span(0, PANEL, 2 * lanes, plain=True):
        columns = start, start + lanes
        scales = [stored.view(I16).load(column, lanes).to(F32) for column in columns]
        weights = [_unpack(kind, (stored + 2 * PANEL).view(I32) + column) for column in columns]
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
                sums[row][column] = sums[row].load(column, lanes) + total.to(F32) * (
                    scale * block[0]
                )


def _unpack(kind: str, words: Pointer) -> list[Value]:
    """One vector of columns, as the operands that this processor's dot product takes."""
    processor = Emitting.processor
    if kind == "int8":
        fours = [words.load(n * PANEL, processor.lanes) for n in range(BLOCK // 4)]
    else:
        eights = [words.load(n * PANEL, processor.lanes) for n in range(BLOCK // 8)]
        fours = [(each << shift) & ~0x0F0F0F0F for each in eights for shift in (0, 4)]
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
