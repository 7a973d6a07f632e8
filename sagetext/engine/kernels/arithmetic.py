"""Elementary functions in plain arithmetic, so that LLVM can vectorize them with no C library."""

import math
from collections.abc import Sequence

from sagetext.engine.kernels.language import span
from sagetext.engine.kernels.values import (
    F16,
    F32,
    I16,
    I32,
    Emitting,
    Operand,
    Pointer,
    Value,
    Variable,
    as_type,
    intrinsic,
    smaller,
    where,
)

# Adding this to a float leaves its nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
# The first part of ln 2 has few bits, so that its product with an integer is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Abramowitz and Stegun's formula 7.1.26 for erf, whose error is at most 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def exp(x: Value) -> Value:
    """Gives 0 below e**-60, because some processors are very slow on denormal numbers."""
    bounded = smaller(x, 80)
    rounded = bounded * (1 / math.log(2)) + ROUNDER
    power = rounded - ROUNDER
    rest = bounded - power * _LN2_HIGH - power * _LN2_LOW
    two_to_the_power = ((rounded.view(I32) + 127) << 23).view(F32)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * two_to_the_power
    return where(x < -60, as_type(0, x.type), result)


def log(x: Value) -> Value:
    """For a positive x, to about five digits."""
    bits = x.view(I32)
    mantissa = (bits & 0x7FFFFF | 127 << 23).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return ((bits >> 23) - 127).to(F32) * math.log(2) + series


def activation(kind: str, x: Value) -> Value:
    match kind:
        case "relu":
            return where(x < 0, as_type(0, x.type), x)
        case "silu":
            return x / (1 + exp(0 - x))
        case "tanh_gelu":
            return x / (1 + exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    z = abs(x) * math.sqrt(0.5)
    tail = 0.5 * _polynomial(1 / (1 + _ERF_SCALE * z), _ERF_TERMS) * exp(0 - z * z)
    return x * where(x < 0, tail, 1 - tail)


def highest(values: Pointer, start: Operand, stop: Operand) -> Value:
    peak = Variable(-3e38)
    for i in span(start, stop):
        peak.set(intrinsic("llvm.maxnum", peak, values[i], flags=["nnan", "nsz"]))
    return peak


def widen(kind: str, bits: Value) -> Value:
    """Floats from the bits of 16-bit ones."""
    if kind == "bfloat16":
        return (bits.to(I32) << 16).view(F32)
    if Emitting.processor.name != "sse2":
        return bits.view(F16).to(F32)
    # Without an instruction for this, LLVM would call a library that may not be there.
    return ((bits.to(I32) << 13) & ~0x70000000).view(F32) * 2.0**112


def float_bytes(kind: str) -> int:
    return 4 if kind == "float32" else 2


def stored_float(kind: str, table: Pointer, index: Value, lanes: int | None = None) -> Value:
    """The float at `index`, or with `lanes`, a vector of those from there on."""
    numbers = table.view(F32 if kind == "float32" else I16)
    stored = numbers.load(index, lanes) if lanes else numbers[index]
    return stored if kind == "float32" else widen(kind, stored)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    result = as_type(terms[-1], x.type)
    for term in reversed(terms[:-1]):
        result = result * x + term
    return result
