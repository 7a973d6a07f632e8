"""Runs sample text through a graph, to calibrate the small weights and then to check them."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sagetext.engine.prepared import Quality
from sagetext.engine.requests import EngineOptions
from sagetext.engine.resources import thread_count
from sagetext.engine.runner import Floats, Ids, Piece
from sagetext.engine.sampler import top_ids
from sagetext.engine.tuned.cache import Cache
from sagetext.engine.tuned.layout import Shape, shortlist_size
from sagetext.engine.tuned.quantize import Statistics
from sagetext.engine.tuned.session import Body, Tables, open_session

Windows = Sequence[Sequence[int]]

_WINDOW = 256
_MOST_TOKENS = 1280
_MARGINS = (3, 4, 6, 8, 12, 16, 24, 32)
_CHECKED_TOP_K = (1, 8, 50, 200)
# The worst rank on the sample text may fill this share of a shortlist. The rest is a safety margin.
_HEADROOM = 0.7


def sample_windows(name: str, tokenizer: Tokenizer, context_length: int) -> Windows:
    text = (files(__package__) / "samples" / f"{name}.txt").read_text(encoding="utf-8")
    ids = tokenizer.encode(text, add_special_tokens=False).ids[:_MOST_TOKENS]
    size = min(_WINDOW, context_length)
    return [ids[start : start + size] for start in range(0, len(ids) - 1, size)]


class Probe:
    """A graph with a cache for one window."""

    def __init__(self, graph: Path, shape: Shape) -> None:
        session = open_session(graph, thread_count(EngineOptions()), spin=False)
        self._body = Body(session, Tables(graph.parent), Cache(shape, 1, _WINDOW))

    def read(self, windows: Windows, widths: Mapping[str, int]) -> Iterator[dict[str, Floats]]:
        """For each window, the named values at every position."""
        for ids in windows:
            values = {name: np.empty((len(ids), n), np.float32) for name, n in widths.items()}
            self._body.run([Piece(0, 0, ids, wanted=len(ids))], values)
            yield values

    def statistics(self, windows: Windows, widths: Mapping[str, int]) -> dict[str, Statistics]:
        sums = {name: np.zeros((3, width)) for name, width in widths.items()}
        for values in self.read(windows, widths):
            for name, value in values.items():
                rest = value[1:].astype(np.float64)
                sums[name] += rest.sum(axis=0), np.square(rest).sum(axis=0), value[0]
        count = sum(len(ids) - 1 for ids in windows)
        moments = {name: total / [[count], [count], [len(windows)]] for name, total in sums.items()}
        return {
            name: Statistics(*np.array([mean, (square - mean**2).clip(0), first], np.float32))
            for name, (mean, square, first) in moments.items()
        }


def check_body(
    probe: Probe, windows: Windows, reference: Sequence[Floats], table: Floats
) -> tuple[Quality, list[Ids]]:
    """The quality of the 8-bit body in `probe`, and each position's true best tokens, in order.

    `reference` holds the fp32 body's hidden states for each window.
    """
    agreed = positions = 0
    extra_loss = 0.0
    best_ids: list[Ids] = []
    outputs = probe.read(windows, {"hidden": table.shape[1]})
    for ids, hidden, values in zip(windows, reference, outputs, strict=True):
        true, rounded = hidden @ table.T, values["hidden"][:-1] @ table.T
        for scores in true:
            best = top_ids(scores, max(_CHECKED_TOP_K))
            best_ids.append(best[np.argsort(-scores[best])])
        positions += len(rounded)
        agreed += int((true[:-1].argmax(axis=1) == rounded.argmax(axis=1)).sum())
        extra_loss += _loss(rounded, ids[1:]) - _loss(true[:-1], ids[1:])
    ratio = float(np.exp(min(extra_loss / positions, 50)))
    return Quality(positions, agreed / positions, ratio), best_ids


def check_head(graph: Path, reference: Sequence[Floats], best_ids: Sequence[Ids]) -> int | None:
    """The smallest margin at which this head's shortlists hold the true best tokens."""
    session = open_session(graph, thread_count(EngineOptions()), spin=False)
    estimates = (row for hidden in reference for row in session.run(None, {"hidden": hidden})[0])
    ranks = [_ranks(ids, estimate) for ids, estimate in zip(best_ids, estimates, strict=True)]
    worst = dict(zip(_CHECKED_TOP_K, np.max(ranks, axis=0), strict=True))
    return next((margin for margin in _MARGINS if _holds(margin, worst)), None)


def _loss(logits: Floats, following: Sequence[int]) -> float:
    shifted = logits - logits.max(axis=1, keepdims=True)
    chosen = shifted[np.arange(len(following)), following]
    return float((np.log(np.exp(shifted).sum(axis=1)) - chosen).sum(dtype=np.float64))


def _ranks(best_ids: Ids, estimate: Floats) -> list[int]:
    """For each k, how far down the estimates one must go to find all of the true top k."""
    lowest = np.minimum.accumulate(estimate[best_ids])
    return [int(np.count_nonzero(~(estimate < lowest[:best][-1]))) for best in _CHECKED_TOP_K]


def _holds(margin: int, worst: Mapping[int, int]) -> bool:
    sizes = {best: shortlist_size(best, margin) for best in worst}
    return all(size is None or worst[best] <= size * _HEADROOM for best, size in sizes.items())
