"""Builds, calibrates and checks the graphs of the tuned path."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sagetext.contract.errors import SagetextError
from sagetext.engine.prepared import Quality
from sagetext.engine.requests import Precision
from sagetext.engine.tuned import families, layout
from sagetext.engine.tuned.architecture import Architecture, Checkpoint
from sagetext.engine.tuned.body import HIDDEN, build_body, taps
from sagetext.engine.tuned.calibration import Probe, check_body, check_head, sample_windows
from sagetext.engine.tuned.head import build_estimate, save_alone, save_full_head
from sagetext.engine.tuned.writer import Graph, save
from sagetext.models.folder import ModelFiles
from sagetext.models.weights import Weights

# `fast` is refused if its top-1 agreement with fp32 is lower, or its perplexity ratio higher.
_LEAST_AGREEMENT = 0.85
_MOST_PERPLEXITY = 1.05
# Below this agreement, speculative decoding would reject too many tokens to save time.
_LEAST_DRAFT_AGREEMENT = 0.7
# Longer shortlists take more time to score than a head of twice the size does.
_WIDEST_4_BIT_MARGIN = 6


def prepare_tuned(
    files: ModelFiles,
    tokenizer: Tokenizer,
    out: Path,
    precision: Precision,
    progress: Callable[[str], None],
) -> Quality:
    model = families.describe(files.config, Checkpoint(Weights(files)))
    shape = layout.Shape(model.layers, model.kv_heads, model.head_size, model.context_length)
    table = model.embeddings if model.head is None else model.head
    _save_tables(model, out)

    def on_layer(kind: str) -> Callable[[int], None]:
        def report(n: int) -> None:
            if n % 12 == 0:
                progress(f"Writing the {kind} graph: layer {n + 1} of {model.layers}")

        return report

    float_body = build_body(model, out / "float.data", on_layer("fp32"))
    progress("Calibrating on sample text")
    tapped = tuple(name for n in range(model.layers) for name in taps(n))
    save(out / layout.FLOAT_GRAPH, float_body, also=tapped)
    probe = Probe(out / layout.FLOAT_GRAPH, shape)
    widths = dict.fromkeys((*tapped, HIDDEN), len(table[0]))
    windows = sample_windows("calibration", tokenizer, model.context_length)
    statistics = probe.statistics(windows, widths)
    # onnxruntime's IO binding keeps its list of outputs, so this run asks for the same ones.
    windows = sample_windows("held_out", tokenizer, model.context_length)
    reference = [values[HIDDEN] for values in probe.read(windows, widths)]
    del probe

    int8_body = build_body(model, out / "int8.data", on_layer("8-bit"), statistics)
    save(out / layout.INT8_GRAPH, int8_body)
    progress("Checking the 8-bit graph against fp32")
    quality, best_ids = check_body(Probe(out / layout.INT8_GRAPH, shape), windows, reference, table)
    for bits in (4, 8):
        progress(f"Checking that the {bits}-bit head finds the best tokens")
        data, trial = out / "head.data", out / "head.onnx"
        data.unlink(missing_ok=True)
        head = build_estimate(table, statistics[HIDDEN], data, bits=bits)
        save_alone(head, trial)
        margin = check_head(trial, reference, best_ids)
        trial.unlink()
        if margin and margin <= _WIDEST_4_BIT_MARGIN:
            break
    if margin is None:
        progress("It does not for this model, so the slower fp32 head is used")
    save(out / layout.FLOAT_GRAPH, float_body, head)
    save(out / layout.INT8_GRAPH, int8_body, head)
    replace(shape, shortlist_margin=margin).write(out)

    if precision == "fast":
        refuse_damage(quality)
        progress(str(quality))
        _remove(out / layout.FLOAT_GRAPH, float_body)
    elif quality.top1_agreement < _LEAST_DRAFT_AGREEMENT:
        progress(f"Speculative decoding with the 8-bit layers is off for this model: {quality}")
        _remove(out / layout.INT8_GRAPH, int8_body)
    return quality


def refuse_damage(quality: Quality) -> None:
    if not (
        quality.top1_agreement >= _LEAST_AGREEMENT and quality.perplexity_ratio <= _MOST_PERPLEXITY
    ):
        raise SagetextError(
            f'precision = "fast" damages this model: {quality}. It needs {_LEAST_AGREEMENT:.0%} '
            f'and {_MOST_PERPLEXITY - 1:+.0%} at worst. Set precision = "exact".'
        )


def _save_tables(model: Architecture, out: Path) -> None:
    tables = {
        layout.EMBEDDINGS: model.embeddings,
        layout.HEAD: model.head,
        layout.POSITIONS: model.positions,
    }
    for name, table in tables.items():
        if table is not None:
            np.save(out / name, np.ascontiguousarray(table))
    save_full_head(out / layout.FULL_HEAD_GRAPH)


def _remove(path: Path, graph: Graph) -> None:
    path.unlink()
    graph.data.unlink(missing_ok=True)
