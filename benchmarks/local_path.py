"""`python -m benchmarks.local_path`: the whole local path, and what its hops cost.

One client, gpt2, `exact`. The sides of each comparison take turns, and the medians are compared.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import httpx
from rich.console import Console
from rich.progress import track

from benchmarks.engine import peers, workloads
from benchmarks.engine.models import GPT2
from benchmarks.processes import PeakMemory, Running, listening, server_behind
from sagetext.measure.prompts import distinct_prompts

# Sampled, because greedy GPT-2 repeats itself, which prompt lookup speeds up.
_WORK = workloads.SAMPLED
_HOP_CALLS = 30

Ask = Callable[[str], object]
Finding = tuple[bool, str]


def median_seconds(
    title: str, sides: list[Ask], prompts: Iterator[str], rounds: int
) -> list[float]:
    """The first round warms up, and is not counted."""
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in track(range(rounds + 1), title, console=Console(stderr=True), auto_refresh=False):
        for ask, timings in zip(sides, seconds, strict=True):
            prompt, start = next(prompts), time.perf_counter()
            ask(prompt)
            timings.append(time.perf_counter() - start)
    return [statistics.median(timings[1:]) for timings in seconds]


def against_transformers(local: Running, prompts: Iterator[str], rounds: int) -> list[Finding]:
    ours = peers.Server(local.url)
    with peers.transformers(GPT2) as theirs, PeakMemory(local) as memory:
        sides: list[Ask] = [
            lambda prompt: ours.complete(prompt, _WORK),
            lambda prompt: theirs.generate([prompt], _WORK, 1),
        ]
        mine, other = median_seconds("Against transformers", sides, prompts, rounds)
    speeds = f"{_WORK['max_tokens'] / mine:.0f} against {_WORK['max_tokens'] / other:.0f} tokens/s"
    return [
        (other / mine >= 2.5, f"{other / mine:.1f} times transformers ({speeds}); target 2.5"),
        (memory.peak < 1.2e9, f"{memory.peak / 1e9:.2f} GB at the peak; target under 1.2"),
    ]


def cost_of_the_hops(local: Running, prompts: Iterator[str], rounds: int) -> Finding:
    with httpx.Client(trust_env=False) as http:

        def asker(url: str) -> Ask:
            # `test` skips the model, whose own spread is wider than what is measured here.
            return lambda prompt: http.post(
                f"{url}/gettext", json={"input": prompt, "test": True}
            ).raise_for_status()

        sides = [asker(local.url), asker(server_behind(local)[1])]
        whole, bare = median_seconds("The hops", sides, prompts, rounds * _HOP_CALLS)
    added = 1000 * (whole - bare)
    return added < 10, f"gateway, proxy and runtime add {added:.1f} ms; target under 10"


def cost_of_streaming(local: Running, prompts: Iterator[str], rounds: int) -> Finding:
    with httpx.Client(trust_env=False, timeout=60) as http:

        def asker(stream: bool) -> Ask:
            body = {**_WORK, "ignore_eos": True, "stream": stream}
            return lambda prompt: http.post(
                f"{local.url}/v1/completions", json={**body, "prompt": prompt}
            ).raise_for_status()

        streamed, whole = median_seconds("Streaming", [asker(True), asker(False)], prompts, rounds)
    lost = 1 - whole / streamed
    return lost < 0.1, f"streaming costs {lost:.1%} of the throughput; target under 10%"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = max(1, parser.parse_args().rounds)
    prompts = distinct_prompts(seed=0)
    with listening("local") as local:
        findings = [
            *against_transformers(local, prompts, rounds),
            cost_of_the_hops(local, prompts, rounds),
        ]
    with listening("local", "-c", "streaming=true") as local:
        findings.append(cost_of_streaming(local, prompts, 4 * rounds))
    for met, figures in findings:
        print(f"{'met   ' if met else 'MISSED'}  {figures}")
    return int(not all(met for met, _ in findings))


if __name__ == "__main__":
    sys.exit(main())
