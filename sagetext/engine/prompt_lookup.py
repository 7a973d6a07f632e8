"""Prompt lookup: finds the text's last n-gram earlier in the text, and guesses what followed it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The odds that a match of n tokens continues are n ** _POWER to `doubt`. The numbers were fitted
# on GPT-2's own text.
_POWER = 1.5
_DOUBT = {"greedy": 2.0, "sampled": 8.0}
_LONGEST_MATCH = 16
_LEARNING_RATE = 0.5


class Guess(NamedTuple):
    token: int
    # Probability that this token and every earlier guess are accepted.
    probability: float


class PromptLookup:
    """Makes one sequence's guesses, and adapts their probabilities to how many are accepted."""

    def __init__(self, *, greedy: bool) -> None:
        self._doubt = _DOUBT["greedy" if greedy else "sampled"]

    def guess(self, tokens: Sequence[int], most: int) -> list[Guess]:
        matched, following = longest_match(tokens)
        guesses, probability = [], 1.0
        for n in range(most if matched else 0):
            odds = (matched + n) ** _POWER
            probability *= odds / (odds + self._doubt)
            # If the repeating part is shorter than the guess, it is repeated again.
            guesses.append(Guess(tokens[following + n % (len(tokens) - following)], probability))
        return guesses

    def learn(self, guesses: Sequence[Guess], accepted: int) -> None:
        """Raises `doubt` if more guesses were rejected than expected, and lowers it if fewer."""
        surprise, before = float(accepted < len(guesses)), 1.0
        for guess in guesses[: accepted + 1]:
            surprise -= 1 - guess.probability / before
            before = guess.probability
        self._doubt *= math.exp(_LEARNING_RATE * surprise)


def longest_match(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of the last tokens have come before, and the position that last followed them."""
    # One character for each token lets the fast `str.rfind` do the search.
    text = "".join(map(chr, tokens))
    matched = following = 0
    while matched < _LONGEST_MATCH and (at := text.rfind(text[-matched - 1 :], 0, -1)) >= 0:
        matched += 1
        following = at + matched
    return matched, following
