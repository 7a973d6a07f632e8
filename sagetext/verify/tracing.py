"""Finds the tokens behind a text, as the reference would most nearly have chosen them.

Tokenizing the text again would not do: GPT-2 writes two newlines as two tokens, and reads them as
one.
"""

import heapq
from dataclasses import dataclass

from sagetext.verify.reference import Prompt, Reference, Tokens
from sagetext.verify.spelling import Observed

# transformers' default top-k, so a sampled text can usually be traced.
CANDIDATES = 50
# A character has up to four bytes, and white space may come before it.
_MOST_STALLS = 8


@dataclass(frozen=True)
class Trace:
    tokens: Tokens = ()
    # How far each token was behind the reference's own choice.
    margins: tuple[float, ...] = ()
    # False where none of the candidates continues the text.
    complete: bool = False


def trace(reference: Reference, prompt: Prompt, observed: Observed) -> Trace:
    """A best-first search for the spelling whose widest margin is the narrowest."""
    # The widest margin, the characters spelt (negated), the last margin, the tokens in a row that
    # spelt nothing, and then the path.
    frontier: list[tuple[float, int, float, int, Tokens, tuple[float, ...]]]
    frontier = [(0.0, 0, 0.0, 0, (), ())]
    visited = set()
    furthest, most_spelt = Trace(), 0
    while frontier:
        widest, behind, _, stalls, tokens, margins = heapq.heappop(frontier)
        spelt = -behind
        finished = reference.is_finished(prompt, tokens)
        if (finished or observed.open_ended) and observed.matches(reference.text(prompt, tokens)):
            return Trace(tokens, margins, complete=True)
        if spelt > most_spelt:
            furthest, most_spelt = Trace(tokens, margins), spelt
        if finished or stalls > _MOST_STALLS or (spelt, stalls) in visited:
            continue
        visited.add((spelt, stalls))
        row = reference.score(prompt, tokens, first=len(tokens)).margins[0]
        nearest = row.topk(min(CANDIDATES, len(row)), largest=False)
        for margin, token in zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True):
            path = (*tokens, token)
            now = _progress(reference, prompt, observed, path)
            if now is not None:
                stalled = stalls + 1 if now <= spelt else 0
                entry = (max(widest, margin), -now, margin, stalled, path, (*margins, margin))
                heapq.heappush(frontier, entry)
    return furthest


def _progress(reference: Reference, prompt: Prompt, observed: Observed, path: Tokens) -> int | None:
    """A transcript's reply is followed by a label, which is no part of its text."""
    text = reference.text(prompt, path)
    starts = (stop[:size] for stop in prompt.stop_texts for size in range(1, len(stop)))
    texts = (text, *(text.removesuffix(start).rstrip() for start in starts if text.endswith(start)))
    return next((now for one in texts if (now := observed.progress(one)) is not None), None)
