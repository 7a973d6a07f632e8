"""Times each workload on each server in turn, round after round."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from statistics import median

from tqdm import tqdm

from benchmarks.engine import peers
from benchmarks.engine.figures import Figure
from benchmarks.engine.models import SMOLLM2_360M, short_name
from benchmarks.engine.peers import EARLIER, TRANSFORMERS, Peers, Server
from benchmarks.engine.workloads import Workload
from sagetext.measure.prompts import distinct_prompts

# Long enough for the last server's threads to stop spinning.
_SETTLE_SECONDS = 0.1
_WARM_UP = {"max_tokens": 8, "temperature": 0}

Start = Callable[[], AbstractContextManager[Server]]
# Tokens a second in each round, by the server's name.
Speeds = Mapping[str, list[float]]


def measure_speed(workloads: Sequence[Workload], rounds: int, others: Peers) -> Iterator[Figure]:
    """One model at a time, so that only its servers take memory."""
    for model in dict.fromkeys(workload.model for workload in workloads):
        yield from _measure([each for each in workloads if each.model == model], rounds, others)


def _measure(workloads: Sequence[Workload], rounds: int, others: Peers) -> Iterator[Figure]:
    entrants = [_entrants(workload, others) for workload in workloads]
    speeds: list[Speeds] = [defaultdict(list) for _ in workloads]
    supply = distinct_prompts(seed=0)
    with ExitStack() as stack:
        servers: dict[str, Server] = {}
        for starts in entrants:
            for name, start in starts.items():
                if name not in servers:
                    servers[name] = stack.enter_context(start())
                    servers[name].complete("Once upon a time", _WARM_UP)
        progress = stack.enter_context(tqdm(total=rounds * len(workloads), desc=workloads[0].model))
        for round_ in range(rounds):
            for workload, starts, found in zip(workloads, entrants, speeds, strict=True):
                prompts = workload.prompts(supply)
                for name in reversed(starts) if round_ % 2 else starts:
                    time.sleep(_SETTLE_SECONDS)
                    found[name].append(
                        _time_cold(workload, starts[name], prompts)
                        if workload.cold
                        else _time(workload, servers[name], prompts)
                    )
                progress.update()
    for workload, found in zip(workloads, speeds, strict=True):
        yield from compare(workload, found)


def compare(workload: Workload, speeds: Speeds) -> Iterator[Figure]:
    """A ratio is taken within each round, so that the machine's drift cancels out."""

    def typical(name: str) -> str:
        speed = median(speeds[name])
        return f"{1000 / speed:,.0f} ms" if workload.is_latency else f"{speed:,.0f} tokens/s"

    for precision, targets in workload.targets.items():
        work = f"`{precision}`, {short_name(workload.model)}, {workload.title}"
        for peer, target in targets.items():
            wanted = f"{target:g} times" if target else ""
            if peer not in speeds:
                yield Figure(work, f"{peer} was not given", wanted)
                continue
            pairs = zip(speeds[precision], speeds[peer], strict=True)
            ratios = tuple(ours / theirs for ours, theirs in pairs)
            ratio = median(ratios)
            measured = f"{typical(precision)}: **{ratio:.2f} times** {peer} ({typical(peer)})"
            yield Figure(work, measured, wanted, ratio >= target if target else None, ratios)


def _entrants(workload: Workload, others: Peers) -> dict[str, Start]:
    model = workload.model
    starts: dict[str, Start] = {}
    for precision, targets in workload.targets.items():
        starts[precision] = functools.partial(peers.sagetext, model, precision)
        for peer in targets:
            if peer == TRANSFORMERS:
                starts[peer] = functools.partial(peers.transformers, model)
            elif peer == EARLIER[precision] and (program := others.earlier_sagetext):
                starts[peer] = functools.partial(peers.earlier_sagetext, program, model, precision)
            elif gguf := others.ggufs.get((model, peer)):
                context = 2048 if model == SMOLLM2_360M else 1024
                starts[peer] = functools.partial(peers.llama, others.llama_server, gguf, context)
    return starts


def _time(workload: Workload, server: Server, prompts: Sequence[str]) -> float:
    if workload.primed:
        server.complete(prompts[0], {**workload.body, "max_tokens": 1})
        prompts = prompts[1:]
    started = time.perf_counter()
    tokens = server.generate(prompts, workload.body, workload.clients)
    return tokens / (time.perf_counter() - started)


def _time_cold(workload: Workload, start: Start, prompts: Sequence[str]) -> float:
    started = time.perf_counter()
    with start() as server:
        return server.complete(prompts[0], workload.body) / (time.perf_counter() - started)
