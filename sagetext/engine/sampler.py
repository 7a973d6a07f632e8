"""Chooses one sequence's next token, by the rules and in the order of transformers.

It runs just after the weights have swept the processor's caches, so its time depends on the number
of calls into numpy more than on the size of the arrays.
"""

import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.noise import gumbel, noise_key
from sagetext.engine.nucleus import Nucleus
from sagetext.engine.requests import Token
from sagetext.engine.rules.bans import Force, bans
from sagetext.engine.rules.base import Ban, Mask, RuleContext, Scores, require
from sagetext.engine.rules.filters import TopP, filters
from sagetext.engine.rules.penalties import penalties
from sagetext.engine.runner import Floats, Ids, Logits
from sagetext.engine.vocabulary_scans import at_least_the_best, load_scans, top_ids

_LARGEST = float(np.finfo(np.float32).max)
# Without top-k, the shortlist is drawn up after the noise, with room for this many contenders.
_NOISY_BEST = 8
# A shortlist that may have missed a token is tried again, this many times as long.
_WIDENING = 3
# An unlisted estimate is taken to be off by at most this many times the worst listed one.
_ERROR_MARGIN = 1.5


class Sampler:
    """Is told the tokens so far on every call, so it can be asked about speculative tokens too."""

    def __init__(self, context: RuleContext, sequence: int, grammar: Ban | None = None) -> None:
        """Raises `InvalidRequestError` for a value that no rule can work with."""
        self._sampling = sampling = context.sampling
        require(0 <= sampling.temperature < math.inf, "temperature must be 0 or more")
        require(sampling.top_k >= 0, "top_k must be 0 or more")
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._sequence = sequence
        self._penalties = list(penalties(context))
        self._bans = [*([grammar] if grammar else []), *bans(context)]
        # A beam keeps a token with which it can go on, besides those that would end it.
        fewest = max(2, 1 + len(context.endings)) if sampling.num_beams > 1 else 1
        self._top_k = sampling.top_k and max(sampling.top_k, fewest)
        self._filters = list(filters(sampling, fewest))
        unlimited = not sampling.greedy and not sampling.top_k
        self._top_p_alone = unlimited and [type(rule) for rule in self._filters] == [TopP]

    def choose(self, logits: Logits, tokens: Sequence[int]) -> int:
        """The token to follow `tokens`, which begin with the prompt."""
        return self.decide(logits, tokens, error_margin=_ERROR_MARGIN)[0]

    # An extreme temperature or penalty overflows to an infinity, which still ranks rightly.
    @np.errstate(over="ignore")
    def decide(
        self, logits: Logits, tokens: Sequence[int], *, error_margin: float = 0
    ) -> tuple[int, float]:
        """The token, and how far the logits would have to move for the runner-up to win.

        With no `error_margin` it trusts the estimates of a nucleus's mass, as a draft may.
        """
        allowed = self._allowed(tokens)
        if self._top_p_alone and (
            found := self._from_nucleus(logits, tokens, allowed, error_margin)
        ):
            return found
        ids, scores = self._candidates(logits, tokens, allowed)
        scale = 1.0
        if not self._sampling.greedy:
            scores, scale = scores + gumbel(self._key(len(tokens)), ids), self._sampling.temperature
        winner = scores.argmax()
        first, scores[winner] = float(scores[winner]), -np.inf
        return int(ids[winner]), (first - float(scores[scores.argmax()])) * scale

    @np.errstate(over="ignore")
    def beam_scores(self, logprobs: Floats, tokens: Sequence[int]) -> tuple[Ids, Scores]:
        """The tokens that may extend a beam, and what each adds to its score.

        As in transformers, the rules act here on log-probabilities, and not on logits.
        """
        ids, targets = np.arange(len(logprobs)), [one.targets(tokens) for one in self._penalties]
        scores = self._penalized(ids, logprobs, targets)
        if (allowed := self._allowed(tokens)) is not None:
            ids, scores = ids[allowed], scores[allowed]
        if any(isinstance(ban, Force) and ban.allowed(tokens) is not None for ban in self._bans):
            # A forced token costs nothing, however unlikely the model finds it.
            scores[:] = 0
        if not self._sampling.greedy:
            peak = scores.max() / self._sampling.temperature
            ids, scores = self._filtered(ids, scores)
            scores += peak
        return ids, log_softmax(scores) if self._sampling.renormalize_logits else scores

    def beam_noise(self, beam: int, position: int, ids: Ids) -> Scores | float:
        """The best scores after this noise are a sample without replacement."""
        return 0.0 if self._sampling.greedy else gumbel(noise_key(self._seed, beam, position), ids)

    def _candidates(
        self, logits: Logits, tokens: Sequence[int], allowed: Mask | None
    ) -> tuple[Ids, Scores]:
        """The tokens that can be drawn, and their log-probabilities plus a constant."""
        targets = [penalty.targets(tokens) for penalty in self._penalties]
        ids, true = self._contenders(logits, len(tokens), list(set().union(*targets)), allowed)
        scores = self._penalized(ids, true, targets)
        if allowed is not None:
            kept = allowed[ids].nonzero()[0]
            ids, scores = ids[kept], scores[kept]
        return (ids, scores) if self._sampling.greedy else self._filtered(ids, scores)

    def _filtered(self, ids: Ids, scores: Scores) -> tuple[Ids, Scores]:
        """After top-k, the temperature and the filters. The best score is moved to 0."""
        if 0 < self._top_k < len(ids):
            kept = at_least_the_best(scores, scores, self._top_k)
            ids, scores = ids[kept], scores[kept]
        scores = (scores - scores[scores.argmax()]) / self._sampling.temperature
        for rule in self._filters:
            kept = rule.keep(scores).nonzero()[0]
            ids, scores = ids[kept], scores[kept]
        return ids, scores

    def _from_nucleus(
        self, logits: Logits, tokens: Sequence[int], allowed: Mask | None, error_margin: float
    ) -> tuple[int, float] | None:
        """As `decide`, without the whole head. None where a shortlist cannot be sure."""
        if not (size := logits.shortlist_size(_NOISY_BEST)):
            return None
        targets = [penalty.targets(tokens) for penalty in self._penalties]
        nucleus = Nucleus(logits.estimate(), allowed, self._sampling, self._key(len(tokens)))
        ids = nucleus.shortlist(size, list(set().union(*targets)))
        true = logits.of(ids)
        return nucleus.draw(ids, true, self._penalized(ids, true, targets), error_margin)

    def _penalized(self, ids: Ids, true: Floats, targets: Sequence[Sequence[int]]) -> Scores:
        scores = true.astype(np.float64)
        if not len(ids) or math.isnan(scores[scores.argmax()]):
            raise FloatingPointError("the model's scores are not numbers")
        for penalty, its_targets in zip(self._penalties, targets, strict=True):
            at = ids.searchsorted(its_targets)
            adjusted = penalty.adjust(scores[at], its_targets)
            scores[at] = np.minimum(np.maximum(adjusted, -_LARGEST), _LARGEST)
        return scores

    def _allowed(self, tokens: Sequence[int]) -> Mask | None:
        """What the bans leave. One that would leave nothing gives way to those before it."""
        allowed = None
        for ban in self._bans:
            if (mask := ban.allowed(tokens)) is not None:
                narrowed = mask if allowed is None else allowed & mask
                if narrowed.any():
                    allowed = narrowed
        return allowed

    def _contenders(
        self, logits: Logits, position: int, penalized: list[int], allowed: Mask | None
    ) -> tuple[Ids, Floats]:
        """In order, a set of tokens that holds every one that matters, and their true scores."""
        best = 1 if self._sampling.greedy else self._sampling.top_k
        size = logits.shortlist_size(best or _NOISY_BEST) if best or not self._filters else None
        if not size:
            scores = logits.whole()
            return np.arange(len(scores)), scores
        if allowed is not None:
            ids, true = self._best_allowed(logits, position, penalized, allowed, size)
            if not penalized:
                return ids, true
            ids = np.concatenate([ids, penalized])
            order = ids.argsort()
            return ids[order], np.concatenate([true, logits.of(ids[len(true) :])])[order]
        estimate = logits.estimate()
        ranks = estimate if best else self._noisy(estimate, position)
        # A penalty multiplies an estimate's error too, so every penalized token is listed besides.
        if penalized:
            ranks = ranks.copy()
            ranks[penalized] = np.inf
        ids = top_ids(ranks, size + len(penalized))
        return ids, logits.of(ids)

    def _best_allowed(
        self, logits: Logits, position: int, penalized: list[int], allowed: Mask, size: int
    ) -> tuple[Ids, Floats]:
        """A shortlist of the allowed tokens that have no penalty, and their true scores.

        The usual size was measured on the model's likeliest tokens. A ban may leave only unlikely
        ones, whose scores lie closer together. So the list grows until no token outside it could
        be among the best, even with the largest error that an estimate inside it shows.
        """
        best = 1 if self._sampling.greedy else self._sampling.top_k
        if penalized:
            allowed = allowed.copy()
            allowed[penalized] = False
        pool = allowed.nonzero()[0]
        if len(pool) > size:
            estimate = logits.estimate()[pool]
            ranks = estimate if best else self._noisy(logits.estimate(), position)[pool]
            while size < len(pool):
                top = top_ids(ranks, size)
                true = logits.of(pool[top])
                errors = true - estimate[top]
                if not best:
                    errors = errors / max(self._sampling.temperature, 1)
                if not len(top) or _holds_the_best(ranks[top], errors, best or 1):
                    return pool[top], true
                size *= _WIDENING
        return pool, logits.of(pool)

    def _noisy(self, estimate: Floats, position: int) -> Floats:
        return load_scans().noisy(estimate, self._key(position), self._sampling.temperature)

    def _key(self, position: int) -> int:
        return noise_key(self._seed, self._sequence, position)


def scored_token(token: int, logits: Logits, alternatives: int) -> Token:
    """The token with its log-probability under the model's own distribution."""
    scores = logits.whole()
    peak = float(scores.max())
    log_total = peak + math.log(sum(load_scans().masses(scores, peak, 1, peak, peak)) or math.nan)
    others = likeliest(scores, alternatives) if alternatives else ()
    logprobs = tuple((id_, score - log_total) for id_, score in others)
    return Token(token, float(scores[token]) - log_total, logprobs)


def log_softmax(scores: NDArray[Any]) -> NDArray[Any]:
    logprobs: NDArray[Any] = scores - scores.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    return logprobs


def likeliest(logprobs: Floats, count: int) -> tuple[tuple[int, float], ...]:
    ids = top_ids(logprobs, max(count, 1))
    best = ids[np.argsort(-logprobs[ids], kind="stable")[:count]]
    return tuple((int(id_), float(logprobs[id_])) for id_ in best)


def _holds_the_best(estimates: NDArray[Any], errors: NDArray[Any], best: int) -> bool:
    """Whether `best` true scores reach the lowest estimate plus the largest error."""
    ceiling = estimates.min() + np.abs(errors).max()
    return bool(np.count_nonzero(estimates + errors >= ceiling) >= best)
