"""Matrix products with block-quantized weights, by integer dot products.

The activations are rounded to 8 bits, with a scale for each block of 32 inputs. A block's dot
product is exact, and the blocks are added in order, so a row's result does not depend on its
neighbours.
"""

import functools
import itertools
import operator
from typing import Literal

from sagetext.engine.kernels.arithmetic import ROUNDER
from sagetext.engine.kernels.block_formats import BLOCK, FORMATS, GROUP_BLOCKS, BlockKind, Format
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
from sagetext.engine.kernels.products import AHEAD, PANEL, SUM_ROWS, prefetch_lines, write_result
from sagetext.engine.kernels.stored_block import StoredBlock
from sagetext.engine.kernels.values import (
    F32,
    I8,
    I16,
    I32,
    Emitting,
    Matrix,
    Pointer,
    Value,
    Variable,
    as_type,
    call,
    intrinsic,
    larger,
    smaller,
    vector,
    where,
)

TableKind = Literal["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]

# The words of a block of one row's activations: its scale; the sum of its values; what corrects a
# dot product for the codes being unsigned, for the block and for each half; and its 32 bytes. A
# processor with no 8-bit dot product then has the same numbers in 16 bits.
_SCALE, _SUM, _CORRECTION, _HALF_CORRECTIONS, _BYTES, _PAIRS = 0, 1, 2, 3, 5, 13
ACTIVATION_WORDS = 29
_FOURS = BLOCK // 4
_TILE_ROWS = 4
# The rows whose dot products are interleaved, where the registers have room for more than one.
_ROWS_AT_ONCE = {"avx512-vnni": 4, "neon-dotprod": 2}
_PAIR_DOTS = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse2": "llvm.x86.sse2.pmadd.wd",
}
_BYTE_PAIR_DOTS = {"avx512": "llvm.x86.avx512.pmaddubs.w.512", "avx2": "llvm.x86.avx2.pmadd.ub.sw"}


@Kernel
def quantize(
    task: Int,
    tasks: Int,
    rows: Int,
    source: Matrix,
    blocks: Int,
    smooths: Int,
    smoothing: Matrix,
    target: Floats,
) -> None:
    """If it `smooths`, it subtracts the first row of `smoothing` and multiplies by the second."""
    for row in share(rows, task, tasks):
        first = row - row % SUM_ROWS
        for block in span(0, blocks, plain=True):
            values = Variable(source[row].load(block * BLOCK, BLOCK))
            with when(smooths > 0):
                centre, factor = (smoothing[n].load(block * BLOCK, BLOCK) for n in range(2))
                values.set((values - centre) * factor)
            # As integers, the bits of positive floats are in the same order as the floats.
            peak = call(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, abs(values).view(I32))
            scale = larger(peak.view(F32), 1e-30) * (1 / 127)
            levels = (values * (1 / scale) + ROUNDER).view(I32).to(I8)
            place = _activations(target, rows, blocks, first, block) + (row - first) * _words()
            low, high = (
                call("llvm.vector.reduce.add.v16i32", I32, levels.pick(range(n, n + 16)).to(I32))
                for n in (0, 16)
            )
            place[_SCALE], place[_SUM] = scale, (low + high).to(F32) * scale
            place[_CORRECTION] = (low + high) * -128
            place[_HALF_CORRECTIONS], place[_HALF_CORRECTIONS + 1] = low * -128, high * -128
            place[_BYTES] = levels
            if not Emitting.processor.byte_dot:
                # Each four become two pairs, to meet the weights' even and odd bytes.
                order = [start + n for start in range(0, BLOCK, 4) for n in (0, 2, 1, 3)]
                place[_PAIRS] = levels.pick(order).to(I16)


@Kernel
def integer_product(
    kind: BlockKind,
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
    column: Int,
    adds: Int,
    sums: Matrix,
) -> None:
    """As `float_product`, into the target's columns from `column` on.

    `source` is from `quantize`, and `scales` has one for each column.
    """
    processor, sums = Emitting.processor, sums.corner(task * SUM_ROWS)
    widens = FORMATS[kind].bits == 8 and not processor.byte_dot
    for first in span(0, rows, SUM_ROWS, plain=True):
        count = smaller(rows - first, SUM_ROWS)
        for panel in share(panels, task, tasks):
            for row in span(0, count, plain=True):
                sums[row][0] = as_type(0, vector(F32, PANEL))
            for block in span(0, blocks, plain=True):
                stored = StoredBlock(kind, weights, blocks, panel, block, processor.lanes)
                activations = _activations(source, rows, blocks, first, block)
                (_add_block_in_tiles if widens else _add_block)(stored, activations, count, sums)
            for row in span(0, count, plain=True):
                result = sums[row].load(0, PANEL) * scales.load(panel * PANEL, PANEL)
                result += bias.load(panel * PANEL, PANEL)
                write_result(result, target[first + row] + (column + panel * PANEL), adds)


@Kernel
def embed_blocks(
    kind: TableKind,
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
    """As `embed`, from a table that is laid out as the head's product reads it."""
    blocks, format_ = width // BLOCK, FORMATS[kind]
    for row in share(rows, task, tasks):
        with when(ids[row] >= 0):
            panel, column = ids[row] // PANEL, ids[row] % PANEL
            for block in span(0, blocks, plain=True):
                stored = StoredBlock(kind, table, blocks, panel, block, lanes=1)
                for n in range(_FOURS):
                    step = stored.scale(column, n * format_.scales_per_block // _FOURS)
                    codes = stored.four_codes(n, column).view(I8) ^ -128
                    values = codes.to(F32) * step.pick([0] * 4)
                    if format_.has_minimums:
                        values += stored.offset(column).pick([0] * 4)
                    place = target[row] + (block * BLOCK + 4 * n)
                    before = where(adds > 0, place.load(0, 4), 0)
                    place[0] = values * (scale * 2.0 ** (format_.bits - 8)) + before


def _words() -> int:
    return _PAIRS if Emitting.processor.byte_dot else ACTIVATION_WORDS


def _activations(start: Pointer, rows: Value, blocks: Value, first: Value, block: Value) -> Pointer:
    """They lie in the order that a product reads them: by chunk of rows, by block, and by row."""
    return start + (first * blocks + block * smaller(rows - first, SUM_ROWS)) * _words()


def _add_block(stored: StoredBlock, activations: Pointer, rows: Value, sums: Matrix) -> None:
    """Unpacks as many columns as the registers hold, and then uses them for every row."""
    processor, format_ = Emitting.processor, stored.format
    lanes, parts = processor.lanes, format_.scales_per_block
    width = lanes if processor.name in ("avx2", "sse2") else 2 * lanes
    # Without a dot product for bytes, the codes must stay small enough to be summed in 16 bits.
    down = 0 if processor.byte_dot else 8 - format_.bits
    prefetch_lines(stored.start + AHEAD, format_.panel_bytes(GROUP_BLOCKS) // GROUP_BLOCKS)
    for start in span(0, PANEL, width, plain=True):
        columns = [start + offset for offset in range(0, width, lanes)]
        codes = [[stored.four_codes(n, at, low=down > 0) for n in range(_FOURS)] for at in columns]
        if processor.byte_dot == "sdot":
            codes = [[four ^ ~0x7F7F7F7F for four in fours] for fours in codes]
        scales = [[stored.scale(at, n) * (1 << down) for n in range(parts)] for at in columns]
        offsets = [stored.offset(at) for at in columns if format_.has_minimums]
        for first, count in tiles(0, rows, _ROWS_AT_ONCE.get(processor.name, 1)):
            blocks = [activations + (first + row) * _words() for row in range(count)]
            cells = list(itertools.product(range(count), range(len(columns))))
            totals = {(row, n): sums[first + row].load(columns[n], lanes) for row, n in cells}
            for part in range(parts):
                dots = _dots(codes, blocks, format_, part)
                for row, n in cells:
                    scale = scales[n][part] * blocks[row][_SCALE]
                    totals[row, n] += dots[row, n].to(F32) * scale
            for row, n in cells:
                if offsets:
                    totals[row, n] += offsets[n] * blocks[row][_SUM]
            for row, n in cells:
                sums[first + row][columns[n]] = totals[row, n]


def _dots(
    codes: list[list[Value]], blocks: list[Pointer], format_: Format, part: int
) -> dict[tuple[int, int], Value]:
    """For each row and each vector of columns, the dot product over one scale's part of a block.

    Each step waits for the one before, so the steps of different products take turns.
    """
    processor, type_, parts = Emitting.processor, codes[0][0].type, format_.scales_per_block
    words, totals = [block.view(I32) for block in blocks], {}
    cells = list(itertools.product(range(len(blocks)), range(len(codes))))
    for row, n in cells:
        correction = words[row][_CORRECTION if parts == 1 else _HALF_CORRECTIONS + part]
        if not processor.byte_dot:
            correction = Value(Emitting.builder.ashr(correction.raw, I32(8 - format_.bits)))
        totals[row, n] = as_type(0 if processor.byte_dot == "sdot" else correction, type_)
    fours = range(part * _FOURS // parts, (part + 1) * _FOURS // parts)
    # Without an 8-bit dot product, as many products as cannot overflow are added in 16 bits.
    together = 1 if processor.byte_dot else 32767 // (2 * 127 * (2**format_.bits - 1))
    for start in range(0, len(fours), together):
        for row, n in cells:
            operands = [
                (codes[n][four], as_type(words[row][_BYTES + four], type_))
                for four in fours[start : start + together]
            ]
            totals[row, n] = add_dots(totals[row, n], operands)
    return totals


def add_dots(total: Value, operands: list[tuple[Value, Value]]) -> Value:
    """Adds to each word the dot products of that word's four codes and four values."""
    if byte_dot := Emitting.processor.byte_dot:
        name = {"vnni": "x86.avx512.vpdpbusd.512", "sdot": "aarch64.neon.sdot.v4i32.v16i8"}
        ((codes, values),) = operands
        return call(f"llvm.{name[byte_dot]}", total.type, total, codes.view(I8), values.view(I8))
    pairs = functools.reduce(operator.add, itertools.starmap(_byte_pairs, operands))
    return total + _word_pairs(pairs, as_type(1, pairs.type))


def _byte_pairs(codes: Value, values: Value) -> Value:
    """The 16-bit dot product of each two unsigned bytes with two signed ones."""
    if name := _BYTE_PAIR_DOTS.get(Emitting.processor.name):
        return call(name, codes.view(I16).type, codes.view(I8), values.view(I8))
    codes, values = codes.view(I16), values.view(I16)
    even, odd = (each.to(I8).to(I16) for each in (values, values >> 8))
    return (codes & 0xFF) * even + (codes >> 8) * odd


def _word_pairs(weights: Value, values: Value) -> Value:
    """The 32-bit dot product of each two 16-bit numbers, whose own products fit in 16 bits."""
    if name := _PAIR_DOTS.get(Emitting.processor.name):
        return call(name, weights.view(I32).type, weights, values)
    products = (weights * values).to(I32)
    return products.pick(range(0, 8, 2)) + products.pick(range(1, 8, 2))


def _add_block_in_tiles(
    stored: StoredBlock, activations: Pointer, rows: Value, sums: Matrix
) -> None:
    """Widened to 16 bits, 8-bit codes do not fit in the registers, so a few rows' totals do."""
    for first in span(0, rows, _TILE_ROWS, plain=True):
        count = smaller(rows - first, _TILE_ROWS)
        for size in range(1, _TILE_ROWS + 1):
            with when(count.equals(size)):
                blocks = [activations + (first + row) * _words() for row in range(size)]
                _add_tile(stored, blocks, sums.corner(first))


def _add_tile(stored: StoredBlock, blocks: list[Pointer], sums: Matrix) -> None:
    lanes, scale_bytes = Emitting.processor.lanes, stored.format.scale_bytes
    width = min(PANEL, lanes * (4 if len(blocks) == 1 else 2))
    prefetch_lines(stored.start + AHEAD, scale_bytes)
    for start in span(0, PANEL, width, plain=True):
        columns = [start + offset for offset in range(0, width, lanes)]
        totals = [
            [Variable(block.view(I32)[_CORRECTION], vector(I32, lanes)) for _ in columns]
            for block in blocks
        ]
        for word in span(0, _FOURS, plain=True):
            # Prefetches that are spread among the arithmetic stall it less than a burst does.
            words_read = start * _FOURS + word * width
            prefetch_lines(stored.start + (AHEAD + scale_bytes) + words_read * 4, width * 4)
            stored_pairs = [stored.word(word, column).view(I16) for column in columns]
            even_and_odd = [(each & 0xFF, each >> 8) for each in stored_pairs]
            for n, operands in enumerate(zip(*even_and_odd, strict=True)):
                for block, its_totals in zip(blocks, totals, strict=True):
                    pair = as_type((block.view(I32) + word * 2)[_PAIRS + n], vector(I32, lanes))
                    for total, weight in zip(its_totals, operands, strict=True):
                        total.set(_fenced(total + _word_pairs(weight, pair.view(I16))))
        for n, column in enumerate(columns):
            scale = stored.scale(column)
            for row, block in enumerate(blocks):
                scaled = totals[row][n].to(F32) * (scale * block[_SCALE])
                sums[row][column] = sums[row].load(column, lanes) + scaled


def _fenced(total: Value) -> Value:
    """Stops LLVM from regrouping the additions, which would take more registers than there are."""
    return intrinsic("llvm.arithmetic.fence", total.view(F32)).view(I32)
