"""The tuned runner: onnxruntime graphs on a CPU, with a shortlist head and a draft model."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

from sagetext.engine.requests import EngineOptions, Precision
from sagetext.engine.resources import plan_capacity, thread_count
from sagetext.engine.runner import Floats, Ids, Logits, Piece
from sagetext.engine.sampler import top_ids
from sagetext.engine.tuned import layout
from sagetext.engine.tuned.cache import Cache
from sagetext.engine.tuned.pages import use_huge_pages
from sagetext.engine.tuned.session import Body, Tables, open_session, passes

# What each row adds to a step's time, as a share of the time that reading the weights takes.
_ROW_COSTS = {"exact": 0.1, "fast": 0.22}
# A draft of the whole distribution has true scores for this many tokens and estimates the rest.
_DRAFT_SHORTLIST = 256
# How long the rest of the loading waits, so that a first request can go ahead of it.
_FIRST_REQUEST_SECONDS = 1.0


class TunedRunner:
    prefill_tokens = 512

    def __init__(self, folder: Path, precision: Precision, options: EngineOptions) -> None:
        shape = layout.Shape.read(folder)
        weights = (*folder.glob("*.data"), *folder.glob("*.npy"))
        capacity = plan_capacity(
            options,
            context_length=shape.context_length,
            position_bytes=shape.position_bytes,
            weight_bytes=sum(path.stat().st_size for path in weights),
        )
        self.slots, self.context_length = capacity.slots, capacity.context_length
        threads = thread_count(options)

        def session(name: str) -> onnxruntime.InferenceSession:
            return open_session(folder / name, threads, spin=options.spin)

        tables = Tables(folder)
        self._cache = Cache(shape, self.slots, self.context_length)
        self._head = _Head(tables.head, session(layout.FULL_HEAD_GRAPH), shape.shortlist_margin)
        self.row_cost = _ROW_COSTS[precision]
        self.drafts = precision == "exact" and (folder / layout.INT8_GRAPH).exists()

        def body(name: str) -> Body:
            return Body(session(name), tables, self._cache)

        self._body = body(layout.FLOAT_GRAPH if precision == "exact" else layout.INT8_GRAPH)
        self._drafter: Future[Body] = Future()
        self._has_run, self._closed = threading.Event(), threading.Event()
        self._finisher = threading.Thread(target=self._finish_loading, args=[body], daemon=True)
        self._finisher.start()

    def _finish_loading(self, body: Callable[[str], Body]) -> None:
        """Loads what a first token does not need, in the background, for a faster cold start."""
        self._has_run.wait(_FIRST_REQUEST_SECONDS)
        if self.drafts and not self._closed.is_set():
            try:
                self._drafter.set_result(body(layout.INT8_GRAPH))
            except Exception as error:
                self._drafter.set_exception(error)
        if not self._closed.wait(_FIRST_REQUEST_SECONDS):
            use_huge_pages(self._closed.is_set)

    def run(self, pieces: Sequence[Piece]) -> list[list[Logits]]:
        by_slot: dict[int, list[Logits]] = {}
        for group in passes(pieces):
            scores = self._pass(self._body, group)
            row = 0
            for piece in group:
                by_slot[piece.slot] = [_Row(scores, row + n) for n in range(piece.wanted)]
                row += piece.wanted
        self._has_run.set()
        return [by_slot[piece.slot] for piece in pieces]

    def draft(self, piece: Piece) -> Logits:
        return _DraftRow(self._pass(self._drafter.result(), [piece]), 0)

    def copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)

    def close(self) -> None:
        self._closed.set()
        self._has_run.set()
        self._finisher.join()
        del self._body, self._drafter, self._cache, self._head

    def _pass(self, body: Body, group: Sequence[Piece]) -> "_Scores":
        scores = _Scores(self._head, rows=max(1, sum(piece.wanted for piece in group)))
        body.run(group, {"hidden": scores.hidden, "estimate": scores.estimate})
        return scores


@dataclass(frozen=True)
class _Head:
    table: Floats
    full: onnxruntime.InferenceSession
    margin: int | None


class _Scores:
    """What one pass gives. The full head runs only if a row asks, and then for all of them."""

    def __init__(self, head: _Head, rows: int) -> None:
        vocabulary, width = head.table.shape
        self.head = head
        self.hidden: Floats = np.empty((rows, width), np.float32)
        self.estimate: Floats = np.empty((rows, vocabulary), np.float32)

    @cached_property
    def whole(self) -> Floats:
        logits: Floats
        (logits,) = self.head.full.run(None, {"hidden": self.hidden, "table": self.head.table})
        return logits


class _Row:
    def __init__(self, scores: _Scores, row: int) -> None:
        self._scores = scores
        self._row = row

    def whole(self) -> Floats:
        return np.asarray(self._scores.whole[self._row])

    def estimate(self) -> Floats:
        return np.asarray(self._scores.estimate[self._row])

    def shortlist_size(self, best: int) -> int | None:
        return layout.shortlist_size(best, self._scores.head.margin)

    def of(self, ids: Ids) -> Floats:
        # Row by row: one product would wake numpy's threads, to spin against onnxruntime's.
        rows = self._scores.head.table.take(ids, axis=0)
        return np.ravel(rows[:, None] @ self._scores.hidden[self._row])


class _DraftRow(_Row):
    """A draft need only be right most of the time, so it never pays for the full head."""

    def shortlist_size(self, best: int) -> int | None:
        return super().shortlist_size(best) and 8 + best * 3 // 2

    def whole(self) -> Floats:
        scores = self.estimate().copy()
        ids = top_ids(scores, _DRAFT_SHORTLIST)
        scores[ids] = self.of(ids)
        return scores
