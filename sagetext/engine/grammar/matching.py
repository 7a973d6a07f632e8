"""A compiled grammar, and the rule that holds one sequence to it."""

import json
import re
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from sagetext.engine.grammar.constraint import Kind
from sagetext.engine.grammar.vocabulary import Vocabulary
from sagetext.engine.requests import InvalidRequestError
from sagetext.engine.rules.base import Mask, RuleContext

# Masks are computed on the engine's thread, so their time is taken from every caller. llguidance
# bounds the work for one mask. A sequence may use this much processor time at once, and earns more
# with each mask, up to that amount again.
MASK_BURST_SECONDS = 0.25
MASK_SECONDS_EACH = 0.005
# More than a step's speculative tokens, so that checking them computes no mask a second time.
_KEPT_MASKS = 32

# One job's matchers, by their grammar's text. Copies of a matcher share its lexer, which stays
# broken once it has passed a limit. So a job's sequences share one, and different jobs never do.
Matchers = dict[str, LLMatcher]


class Grammar:
    """Immutable, so any number of requests may use one."""

    def __init__(self, kind: Kind, lark: str, vocabulary: Vocabulary) -> None:
        self.kind = kind
        self.vocabulary = vocabulary
        self._text = self._starting_text = lark
        matcher = self._matcher(lark)
        first = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if matcher.is_error():
            raise refusal(kind, matcher.get_error())
        if (space := vocabulary.dropped_space) is not None:
            # The first token usually begins with a space that is not part of the text. Where the
            # text itself may begin with one, the extra space is required, or that one is lost.
            lead = '" "' if matcher.validate_tokens([space]) else '" "?'
            parts = [
                {"lark_grammar": f"start: {lead} @text"},
                {"name": "text", "lark_grammar": lark},
            ]
            self._starting_text = json.dumps({"grammars": parts})
        if (token := int(first.argmax())) != vocabulary.end_id:
            matcher.consume_token(token)
            if not matcher.rollback(1):
                raise refusal(kind, matcher.get_error())

    def rule(self, context: RuleContext, matchers: Matchers, *, starts_text: bool) -> "GrammarRule":
        text = self._starting_text if starts_text else self._text
        if text not in matchers:
            matchers[text] = self._matcher(text)
        return GrammarRule(self, matchers[text], context, drops_space=text != self._text)

    def _matcher(self, text: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary.tokenizer, text, log_level=0, limits=limits)
        if matcher.is_error():
            raise refusal(self.kind, matcher.get_error())
        return matcher


class GrammarRule:
    """A ban on every token that the grammar does not allow next."""

    def __init__(
        self, grammar: Grammar, unused: LLMatcher, context: RuleContext, *, drops_space: bool
    ) -> None:
        self._kind, self._vocabulary = grammar.kind, grammar.vocabulary
        self._unused, self._matcher = unused, unused.deep_copy()
        self._drops_space = drops_space
        self._vocab_size = context.vocab_size
        special = self._vocabulary.special_tokens
        self._endings = list(context.endings)
        self._plain_endings = [token for token in context.endings if token not in special]
        # BART's forced first token is no part of the text.
        forced = context.prompt_length == 1 and context.sampling.forced_bos_token_id in special
        self._start = context.prompt_length + forced
        self._consumed: list[int] = []
        # By the number of consumed tokens that each follows.
        self._masks: dict[int, Mask] = {}
        self._seconds_left = MASK_BURST_SECONDS

    def allowed(self, tokens: Sequence[int]) -> Mask | None:
        if len(tokens) < self._start:
            return None
        new = list(tokens[self._start :])
        if len(new) not in self._masks or new != self._consumed[: len(new)]:
            started = time.thread_time()
            self._move_to(new)
            self._masks[len(new)] = self._mask()
            self._masks.pop(len(new) - _KEPT_MASKS, None)
            self._spend(time.thread_time() - started)
        return self._masks[len(new)]

    def is_exhausted(self, tokens: Sequence[int]) -> bool:
        """Whether the text is complete, and nothing more may follow."""
        mask = self.allowed(tokens)
        return mask is not None and not mask.any()

    def accepts(self, text: str) -> bool:
        matcher = self._unused.deep_copy()
        ids = self._vocabulary.tokenizer.tokenize_str(
            " " * self._drops_space + text, parse_special=True
        )
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def _move_to(self, new: list[int]) -> None:
        """Rolls back speculative tokens that were rejected, and consumes those that are new."""
        shared = min(len(new), len(self._consumed))
        while new[:shared] != self._consumed[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
            self._masks = {at: mask for at, mask in self._masks.items() if at <= shared}
        for token in new[shared:]:
            self._matcher.consume_token(token)
        self._consumed = new

    def _mask(self) -> Mask:
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise refusal(self._kind, self._matcher.get_error())
        end = self._vocabulary.end_id
        bits = np.unpackbits(packed, count=max(end + 1, self._vocab_size), bitorder="little")
        complete, bits[end] = bool(bits[end]), 0
        self._spell_out_forced_text(bits)
        mask = bits[: self._vocab_size].view(np.bool_)
        if complete:
            mask[self._endings] = True
            return mask
        # A special token that the grammar names stays allowed, even if it ends the sequence.
        mask[self._plain_endings] = False
        if not mask.any():
            raise refusal(self._kind, "This model has no token for what must come next")
        return mask

    def _spell_out_forced_text(self, bits: NDArray[np.uint8]) -> None:
        """Replaces a special token that the grammar never named by the first byte of the text.

        llguidance tokenizes forced text. That gives a special token if the text spells one, and
        the unknown token if nothing can write it.
        """
        special, matcher = self._vocabulary.special_ids, self._matcher
        offered = special[bits[special].nonzero()].tolist()
        if len(offered) == 1 and not matcher.validate_tokens(offered):
            bits[offered] = 0
            first = self._vocabulary.tokenizer.tokenize_bytes(matcher.compute_ff_bytes()[:1])[:1]
            bits[first] = matcher.validate_tokens(first)

    def _spend(self, seconds: float) -> None:
        left = min(self._seconds_left + MASK_SECONDS_EACH, MASK_BURST_SECONDS)
        self._seconds_left = left - seconds
        if self._seconds_left < 0:
            raise InvalidRequestError(
                f"The {self._kind} takes longer to follow than the limit of "
                f"{MASK_SECONDS_EACH * 1000:g} ms a token. Make it simpler."
            )


def refusal(kind: Kind, error: str) -> InvalidRequestError:
    """Puts llguidance's error in one line, without its excerpt of the grammar."""
    lines = re.split(r"\n *\d+ \| ", error)[0]
    if kind != "grammar":
        # A position would be in Lark that the caller never saw.
        lines = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", lines)
    if "coerce_one_of" in lines:
        lines = "The branches of its 'oneOf' may overlap. Use 'anyOf'"
    elif re.search(r"fuel|Current row has|[Tt]oo many (items|states|expr)", lines):
        lines = "It has too many alternatives or optional parts at one place. Make it simpler"
    lines = lines.replace("<non-verbose/>", "")
    cause = " ".join(lines.split())[:300].rstrip(".")
    return InvalidRequestError(f"The {kind} cannot be enforced. {cause[:1].upper()}{cause[1:]}.")
