"""How the next token is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sampling:
    """Greedy where `temperature` is 0 or `top_k` is 1. A `top_k` of 0 turns top-k off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    # transformers' kind, which covers the prompt too.
    repetition_penalty: float = 1.0
    # OpenAI's kinds, which cover the new tokens alone.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    min_p: float = 0.0
    typical_p: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1
