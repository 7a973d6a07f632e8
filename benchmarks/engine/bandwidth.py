"""How near a step comes to the speed at which this machine can read memory at all."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

from benchmarks.engine.figures import Figure
from benchmarks.engine.models import GPT2, SMOLLM2, prepared, short_name
from sagetext.engine.requests import EngineOptions, Precision
from sagetext.engine.resources import thread_count
from sagetext.engine.runner import Piece
from sagetext.engine.tuned import layout
from sagetext.engine.tuned.runner import TunedRunner

# For each number of rows, the share of the bandwidth that a step should reach.
_TARGETS = {1: 0.8, 8: 0.6}
_BODIES: dict[Precision, str] = {"exact": layout.FLOAT_BODY, "fast": layout.INT8_BODY}
_POSITION = 64
_REPEATS = 20


def measure_bandwidth(rounds: int) -> Iterator[Figure]:
    for model in (GPT2, SMOLLM2):
        for precision in _BODIES:
            yield from _measure(model, precision, rounds)


def _measure(model: str, precision: Precision, rounds: int) -> Iterator[Figure]:
    """Only the weights count as a step's bytes, though it also reads the cache."""
    folder, threads = prepared(model, precision), thread_count(EngineOptions())
    size = sum((folder / name).stat().st_size for name in (_BODIES[precision], layout.SMALL_HEAD))
    memory = np.ones(size // 8, np.int64)
    parts = np.array_split(memory, threads)
    with (
        closing(TunedRunner(folder, precision, EngineOptions(max_batch_size=8))) as runner,
        ThreadPoolExecutor(threads) as pool,
    ):
        runner.run([Piece(slot, 0, range(_POSITION)) for slot in range(8)])
        for rows, target in _TARGETS.items():
            step = partial(runner.run, [Piece(slot, _POSITION, [slot]) for slot in range(rows)])
            times = [
                (_seconds(step), _seconds(lambda: list(pool.map(np.max, parts))))
                for _ in range(rounds)
            ]
            shares = tuple(reading / stepping for stepping, reading in times)
            stepping, reading = (median(each) for each in zip(*times, strict=True))
            yield Figure(
                f"`{precision}`, {short_name(model)}, a step of {rows}",
                f"{stepping * 1000:.1f} ms for {size / 1e6:.0f} MB: **{median(shares):.0%}** of "
                f"{size / reading / 1e9:.0f} GB/s",
                f"{target:.0%}",
                median(shares) >= target,
                shares,
            )


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)
