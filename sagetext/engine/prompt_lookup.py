"""Guesses that a text will go on as it did when it last said the same thing. These cost nothing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A match of n tokens goes on with odds of n ** 1.5 to the doubt. Fitted on GPT-2's own text.
_POWER = 1.5
_DOUBT = {"greedy": 2.0, "sampled": 8.0}
_LONGEST_MATCH = 16
_LEARNING_RATE = 0.5


class Guess(NamedTuple):
    token: int
    # That this guess and all those before it are right.
    chance: float


class PromptLookup:
    """Learns how far one sequence's repeats can be trusted."""

    def __init__(self, *, greedy: bool) -> None:
        self._doubt = _DOUBT["greedy" if greedy else "sampled"]

    def guess(self, tokens: Sequence[int], most: int) -> list[Guess]:
        matched, following = longest_match(tokens)
        guesses, chance = [], 1.0
        for n in range(most if matched else 0):
            odds = (matched + n) ** _POWER
            chance *= odds / (odds + self._doubt)
            # A loop that is shorter than the guess comes round again.
            guesses.append(Guess(tokens[following + n % (len(tokens) - following)], chance))
        return guesses

    def learn(self, guesses: Sequence[Guess], accepted: int) -> None:
        """Doubt rises with each miss that was not expected, and falls with each such hit."""
        surprise, before = float(accepted < len(guesses)), 1.0
        for guess in guesses[: accepted + 1]:
            surprise -= 1 - guess.chance / before
            before = guess.chance
        self._doubt *= math.exp(_LEARNING_RATE * surprise)


def longest_match(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of the last tokens have come before, and the position that last followed them."""
    # As a string, for the speed of its search.
    text = "".join(map(chr, tokens))
    matched = following = 0
    while matched < _LONGEST_MATCH and (at := text.rfind(text[-matched - 1 :], 0, -1)) >= 0:
        matched += 1
        following = at + matched
    return matched, following
