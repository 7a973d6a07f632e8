"""Rules that forbid tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sagetext.engine.rules.base import Ban, Mask, RuleContext, require, require_ids

_ALWAYS = range(2**62)


class Suppress:
    """Forbids the same tokens whenever the sequence has one of these lengths."""

    def __init__(self, context: RuleContext, ids: Iterable[int], lengths: range = _ALWAYS) -> None:
        # transformers accepts ids past the vocabulary here, and they can never be drawn anyway.
        self._mask = context.all_but(token for token in ids if 0 <= token < context.vocab_size)
        self._lengths = lengths

    def allowed(self, tokens: Sequence[int]) -> Mask | None:
        return self._mask if len(tokens) in self._lengths else None


class Force:
    """Allows only one token when the sequence has this length."""

    def __init__(self, context: RuleContext, token: int, length: int, field: str) -> None:
        require_ids([token], context.vocab_size, field)
        self._mask = ~context.all_but([token])
        self._length = length

    def allowed(self, tokens: Sequence[int]) -> Mask | None:
        return self._mask if len(tokens) == self._length else None


class BadWords:
    """Forbids the token that would complete any of `bad_words_ids`."""

    def __init__(self, context: RuleContext) -> None:
        self._context = context
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in context.sampling.bad_words_ids:
            require(len(word) > 0, "Each entry of bad_words_ids must hold a token id")
            require_ids(word, context.vocab_size, "bad_words_ids")
            # As in transformers, end-of-text on its own is never a bad word.
            if len(word) > 1 or word[0] not in context.eos_ids:
                self._last_tokens[tuple(word[:-1])].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}

    def allowed(self, tokens: Sequence[int]) -> Mask | None:
        tails = (tuple(tokens[len(tokens) - n :]) for n in self._prefix_lengths if n <= len(tokens))
        banned = [token for tail in tails for token in self._last_tokens.get(tail, ())]
        return self._context.all_but(banned) if banned else None


class NoRepeatNGram:
    """Forbids a token that would repeat an n-gram, of the prompt or of the new text."""

    def __init__(self, context: RuleContext) -> None:
        self._context = context
        self._size = context.sampling.no_repeat_ngram_size
        require(self._size >= 0, "no_repeat_ngram_size must be 0 or more")

    def allowed(self, tokens: Sequence[int]) -> Mask | None:
        if len(tokens) < self._size:
            return None
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self._size)
        banned = ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]
        return self._context.all_but(banned) if len(banned) else None


def bans(context: RuleContext) -> Iterator[Ban]:
    """The request's bans, strongest first: one gives way wherever it would leave no token.

    That is how a forced token overrides the bans after it, as it does in transformers.
    """
    sampling, start = context.sampling, context.prompt_length
    if context.unused_ids:
        yield Suppress(context, context.unused_ids)
    if (eos := sampling.forced_eos_token_id) is not None:
        yield Force(context, eos, start + context.max_new_tokens - 1, "forced_eos_token_id")
    if (bos := sampling.forced_bos_token_id) is not None:
        # transformers forces the second token of all, so a longer prompt is not affected.
        yield Force(context, bos, 1, "forced_bos_token_id")
    if sampling.suppress_tokens:
        yield Suppress(context, sampling.suppress_tokens)
    if sampling.begin_suppress_tokens:
        first = start + (start == 1 and bos is not None)
        yield Suppress(context, sampling.begin_suppress_tokens, range(first, first + 1))
    if sampling.bad_words_ids:
        yield BadWords(context)
    if sampling.no_repeat_ngram_size:
        yield NoRepeatNGram(context)
    if context.min_new_tokens:
        yield Suppress(context, context.endings, range(start + context.min_new_tokens))
