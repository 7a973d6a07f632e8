"""Rules that raise or lower the scores of a few tokens."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sagetext.engine.rules.base import Penalty, RuleContext, Scores, require, require_ids


class LogitBias:
    def __init__(self, context: RuleContext) -> None:
        biases = context.sampling.logit_bias
        require_ids(biases, context.vocab_size, "logit_bias")
        require(all(map(math.isfinite, biases.values())), "logit_bias must be finite")
        self._ids = list(biases)
        self._biases = np.fromiter(biases.values(), np.float64)

    def targets(self, tokens: Sequence[int]) -> Sequence[int]:
        return self._ids

    def adjust(self, scores: Scores, targets: Sequence[int]) -> Scores:
        return scores + self._biases


class RepetitionPenalty:
    """transformers' penalty, which covers the prompt too."""

    def __init__(self, penalty: float) -> None:
        require(0 < penalty < math.inf, "repetition_penalty must be above 0")
        self._penalty = penalty

    def targets(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens

    def adjust(self, scores: Scores, targets: Sequence[int]) -> Scores:
        return np.where(scores < 0, scores * self._penalty, scores / self._penalty)


class PresenceAndFrequencyPenalty:
    """OpenAI's penalties, which cover only the new tokens."""

    def __init__(self, context: RuleContext) -> None:
        self._presence = context.sampling.presence_penalty
        self._frequency = context.sampling.frequency_penalty
        require(math.isfinite(self._presence), "presence_penalty must be finite")
        require(math.isfinite(self._frequency), "frequency_penalty must be finite")
        self._prompt_length = context.prompt_length

    def targets(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[self._prompt_length :]

    def adjust(self, scores: Scores, targets: Sequence[int]) -> Scores:
        _, which, counts = np.unique(targets, return_inverse=True, return_counts=True)
        return scores - self._presence - self._frequency * counts[which]


def penalties(context: RuleContext) -> Iterator[Penalty]:
    """The request's penalties, in the order that they apply."""
    sampling = context.sampling
    if sampling.logit_bias:
        yield LogitBias(context)
    if sampling.repetition_penalty != 1:
        yield RepetitionPenalty(sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        yield PresenceAndFrequencyPenalty(context)
