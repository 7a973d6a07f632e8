"""The sampler's passes over a whole vocabulary."""

from sagetext.engine.kernels.arithmetic import exp, log
from sagetext.engine.kernels.language import Float, Floats, Int, Kernel, span
from sagetext.engine.kernels.values import F32, I32, Value, Variable, where
from sagetext.engine.noise import ROUNDS, STEP


@Kernel
def add_noise(
    count: Int, scores: Floats, key: Int, score_weight: Float, noise_weight: Float, target: Floats
) -> None:
    """The noise of `sagetext.engine.noise`, to the few digits that a shortlist needs."""
    for token in span(0, count, interleave=2):
        state = token * int(STEP) + key
        for shift, multiplier in ROUNDS:
            state = (state ^ state >> int(shift)) * int(multiplier)
        # Winners have a uniform number near 1, so its distance from 1 is what must be precise.
        uniform, distance = _fraction(state), _fraction(state ^ -1)
        series = distance * (1 + distance * (1 / 2 + distance * (1 / 3 + distance * (1 / 4))))
        exponential = where(distance < 0.1, series, 0 - log(uniform))
        target[token] = scores[token] * score_weight - log(exponential) * noise_weight


@Kernel
def weigh(
    count: Int, scores: Floats, peak: Float, factor: Float, low: Float, high: Float, masses: Floats
) -> None:
    """Sums exp((score - peak) * factor) for the scores below `low`, above `high`, and between."""
    below, between, above = Variable(0.0), Variable(0.0), Variable(0.0)
    for token in span(0, count, interleave=2):
        value = scores[token]
        weight = exp((value - peak) * factor)
        below.add_in_any_order(where(value < low, weight, 0))
        above.add_in_any_order(where(value > high, weight, 0))
        between.add_in_any_order(where((value >= low) & (value <= high), weight, 0))
    masses[0], masses[1], masses[2] = below, between, above


def _fraction(state: Value) -> Value:
    """The top 52 bits, in two halves, because AVX2 cannot convert 64-bit integers to floats."""
    high, low = (state >> 38).to(I32), (state >> 12).to(I32) & (2**26 - 1)
    return high.to(F32) * 2.0**-26 + (low.to(F32) + 0.5) * 2.0**-52
