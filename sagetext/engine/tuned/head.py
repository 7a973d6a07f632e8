"""Builds the output head twice: in 4 or 8 bits to draw up a shortlist, and whole in fp32."""

from pathlib import Path

import numpy as np

from sagetext.engine.runner import Floats
from sagetext.engine.tuned.architecture import Linear
from sagetext.engine.tuned.body import HIDDEN
from sagetext.engine.tuned.quantize import Statistics, absorbing, add_quantized, smoothing_scales
from sagetext.engine.tuned.writer import Graph, save


def build_estimate(table: Floats, seen: Statistics, data: Path, *, bits: int) -> Graph:
    """Keeps the offset that all logits share, since a repetition penalty depends on their sign."""
    # What all the rows share says nothing about their order, and would use up the bits.
    common = table.mean(axis=0, dtype=np.float64).astype(np.float32)
    weight = (table - common).T
    divisor = smoothing_scales(np.sqrt(seen.variance), weight)
    graph = Graph(data, outputs=["estimate"])
    centred = graph.add("Sub", HIDDEN, graph.constant(seen.mean))
    smoothed = graph.add("Div", centred, graph.constant(divisor))
    scores = add_quantized(
        graph, smoothed, absorbing(Linear(weight), seen.mean, divisor), bits=bits
    )
    offset = graph.add("MatMul", HIDDEN, graph.constant(common[:, None]))
    graph.add("Add", scores, offset, outputs=("estimate",))
    return graph


def save_alone(estimate: Graph, path: Path) -> None:
    """Saves the head as a graph of its own, whose input is the hidden states."""
    body = Graph(path)
    body.input(HIDDEN, np.float32, "rows", "width")
    save(path, body, estimate)


def save_full_head(path: Path) -> None:
    """The table is an input, so this reads the mapped file and keeps no second copy of it."""
    graph = Graph(path, outputs=["logits"])
    hidden = graph.input(HIDDEN, np.float32, "rows", "width")
    table = graph.input("table", np.float32, "vocabulary", "width")
    graph.add("Gemm", hidden, table, outputs=("logits",), transB=1)
    save(path, graph)
