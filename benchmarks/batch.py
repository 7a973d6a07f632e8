"""`python -m benchmarks.batch`: the memory of `sagetext batch`, and the speed of `--local`."""

import argparse
import itertools
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.engine.figures import Figure, markdown
from benchmarks.processes import SAGETEXT, listening
from sagetext.batch.in_process import DEFAULT_CONCURRENCY
from sagetext.batch.output import open_output
from sagetext.batch.parallel import answer_in_order
from sagetext.batch.requests import Prompting
from sagetext.batch.run import write_answers
from sagetext.batch.source import Source
from sagetext.batch.task import Reply, Request
from sagetext.measure.prompts import distinct_prompts

_CLIENTS = 16
_TOKENS = 50
# Peak memory may grow by this factor between the two sizes, and still count as flat.
_FLAT = 1.1


def answer_with_stand_in(rows: int) -> tuple[float, float]:
    """In a process of its own. Gives its peak memory in MB, and its rows a second."""

    def stand_in(_: int, request: Request) -> Reply:
        return Reply(200, {"output": [json.loads(request.body)["input"][::-1]]})

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tickets.csv")
        with path.open("w", encoding="utf-8") as file:
            file.write("id,text\n")
            file.writelines(f'{n},"Ticket {n}, {"about this " * 16}"\n' for n in range(rows))
        start = time.perf_counter()
        source = Source(path, Prompting(template="Classify: {text}"))
        with open_output(Path(folder, "labels.csv"), source) as output:
            answers = answer_in_order(source.tasks(), stand_in, DEFAULT_CONCURRENCY)
            write_answers(source, output, answers)
        seconds = time.perf_counter() - start
    assert (output.record.rows, output.record.failed) == (rows, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6, rows / seconds


def memory(sizes: list[int]) -> Iterator[Figure]:
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        measured = list(pool.map(answer_with_stand_in, sizes))
    smallest = measured[0][0]
    for rows, (peak, rate) in zip(sizes, measured, strict=True):
        work = f"{rows:,} rows, CSV to CSV, on a stand-in model"
        said = f"{peak:.0f} MB at the peak, {rate:,.0f} rows/s"
        if rows == sizes[0]:
            yield Figure(work, said)
        else:
            yield Figure(work, said, f"within {_FLAT} times the first", peak <= _FLAT * smallest)


def in_process(prompts: list[str], model: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "prompts.json"), Path(folder, "out.jsonl")
        source.write_text(json.dumps(prompts), encoding="utf-8")
        options = ["--length", str(_TOKENS), "--seed", "1", "--ignore-eos", *model]
        subprocess.run([*SAGETEXT, "batch", source, "--out", out, "--local", *options], check=True)
        return [json.loads(line)["output"] for line in out.read_bytes().splitlines()]


def through_a_server(prompts: list[str], model: list[str]) -> list[str]:
    with (
        listening("serve", *model) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=300) as http,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):

        def ask(prompt: str) -> str:
            body = {"input": prompt, "length": _TOKENS, "seed": 1, "ignore_eos": True}
            return str(http.post("/gettext", json=body).raise_for_status().json()["output"][0])

        return list(clients.map(ask, prompts))


def speed(rows: int, rounds: int, model: list[str]) -> Figure:
    """Each side is timed from its command's start to its end, so both load the model."""
    prompts = list(itertools.islice(distinct_prompts(seed=0), rows))
    # So that neither side pays for preparing the model.
    in_process(prompts[:1], model)
    rates: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        texts = []
        for side, measured in zip((in_process, through_a_server), rates, strict=True):
            start = time.perf_counter()
            texts.append(side(prompts, model))
            measured.append(rows * _TOKENS / (time.perf_counter() - start))
        assert texts[0] == texts[1], "the two sides gave different texts"
    ours, served = map(statistics.median, rates)
    return Figure(
        f"`--local` against {_CLIENTS} clients of `sagetext serve`, {rows} rows",
        f"{ours:.0f} against {served:.0f} tokens/s: {ours / served:.2f} times",
        "at least 1",
        ours >= served,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("memory", "speed"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--rows", type=int, default=256, help="for the speed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", help="for the speed; by default the settings' own")
    given = parser.parse_args()
    figures = [] if given.only == "speed" else list(memory(given.sizes))
    if given.only != "memory":
        figures.append(
            speed(given.rows, given.rounds, ["--model", given.model] if given.model else [])
        )
    print(markdown(figures))
    return int(any(figure.met is False for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
