"""The user's model in plain transformers, in fp32. It shares no tokenizer or sampler with ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from sagetext.engine.torch.model import context_limit, load_causal_model, loading
from sagetext.models.folder import ModelFiles
from sagetext.models.layout import read_json

# The options of `generate` that change a greedy text, each with the value that changes nothing.
_GREEDY_OPTIONS = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_eos_token_id": None,
}
# As in OpenAI's protocol, since JSON has no infinity.
_LOWEST_LOGPROB = -9999.0

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    ids: Tokens
    length: int
    end_ids: Tokens
    # A ConvAI model's speakers. New tokens take the last one.
    type_ids: Tokens | None = None
    # A transcript's labels. Its reply ends at one, and has no space at either end.
    stops: tuple[str, ...] = ()
    # For `generate`.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scores:
    """Each is [position, token], for every new token and the one after the last."""

    logprobs: torch.Tensor
    # How far each token is behind the one that greedy decoding takes.
    margins: torch.Tensor


class Reference:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._model = load_causal_model(files.folder)
        with loading(files.folder):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                files.folder,
                config=self._model.config,
                local_files_only=True,
                trust_remote_code=False,
            )
        # SentencePiece drops a leading space, so new tokens are read after another.
        self._anchor = self.encode("a")[-1:]
        self._anchor_length = len(self.decode(self._anchor, skip_special_tokens=True))
        self.context_length = context_limit(self._model.config)
        self.vocabulary_size: int = self._model.get_input_embeddings().num_embeddings
        config = files.config | (files.config.get("text_config") or {})
        saved = config | read_json(files.folder / "generation_config.json")
        self.end_ids = self._ids(saved.get("eos_token_id"))
        self.start_ids = (self._ids(saved.get("bos_token_id")) or self.end_ids)[:1]
        self.saved_options = {
            name: saved[name]
            for name, neutral in _GREEDY_OPTIONS.items()
            if saved.get(name) not in (None, neutral)
        }

    def encode(self, text: str, *, add_special_tokens: bool = False) -> Tokens:
        encoded = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return tuple(encoded["input_ids"])

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(
            self.tokenizer.decode(
                list(ids),
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=False,
            )
        )

    def text(self, prompt: Prompt, tokens: Tokens) -> str:
        """The reply that these tokens spell."""
        text = self._spelt(prompt, tokens)
        for stop in prompt.stops:
            text = text.partition(stop)[0]
        return text.strip() if prompt.stops else text

    def is_finished(self, prompt: Prompt, tokens: Tokens) -> bool:
        if len(tokens) >= prompt.length or (tokens and tokens[-1] in prompt.end_ids):
            return True
        return any(stop in self._spelt(prompt, tokens) for stop in prompt.stops)

    @torch.inference_mode()
    def generate(
        self, prompt: Prompt, give_up: Callable[[Tokens], bool] = lambda tokens: False
    ) -> Tokens:
        def stop(rows: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            new = (tuple(row[len(prompt.ids) :]) for row in rows.tolist())
            return torch.tensor([self.is_finished(prompt, one) or give_up(one) for one in new])

        with loading(self.files.folder, "run"):
            rows = self._model.generate(
                **self._inputs(prompt, ()),
                do_sample=False,
                max_new_tokens=prompt.length,
                eos_token_id=list(prompt.end_ids) or None,
                pad_token_id=next(iter(prompt.end_ids), None),
                stopping_criteria=transformers.StoppingCriteriaList([stop]),
                **prompt.options,
            )
        return tuple(rows[0, len(prompt.ids) :].tolist())

    @torch.inference_mode()
    def score(self, prompt: Prompt, tokens: Tokens, *, first: int = 0) -> Scores:
        """One forward pass, so each token is judged after those before it, whoever chose them."""
        wanted = len(tokens) + 1 - first
        inputs: dict[str, Any] = self._inputs(prompt, tokens)
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            inputs["logits_to_keep"] = wanted
        logits = self._model(**inputs).logits[0, -wanted:].float()
        penalise = transformers.RepetitionPenaltyLogitsProcessor(
            float(prompt.options.get("repetition_penalty", 1))
        )
        rows = []
        for position, row in enumerate(logits, first):
            seen = inputs["input_ids"][:, : len(prompt.ids) + position]
            rows.append(penalise(seen, row[None])[0])
            if position < prompt.options.get("min_new_tokens", 0):
                rows[-1][list(prompt.end_ids)] = -torch.inf
        chosen_by = torch.stack(rows)
        logprobs = logits.log_softmax(-1).nan_to_num(_LOWEST_LOGPROB).clamp(min=_LOWEST_LOGPROB)
        return Scores(logprobs, chosen_by.amax(-1, keepdim=True) - chosen_by)

    def _spelt(self, prompt: Prompt, tokens: Tokens) -> str:
        said = tokens[:-1] if tokens and tokens[-1] in prompt.end_ids else tokens
        return self.decode(self._anchor + said, skip_special_tokens=True)[self._anchor_length :]

    def _inputs(self, prompt: Prompt, tokens: Tokens) -> dict[str, torch.Tensor]:
        ids = torch.tensor([prompt.ids + tokens])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if types := prompt.type_ids:
            inputs["token_type_ids"] = torch.tensor([types + types[-1:] * len(tokens)])
        return inputs

    def _ids(self, value: Any) -> Tokens:
        listed = value if isinstance(value, list) else [value]
        return tuple(id_ for id_ in listed if type(id_) is int and 0 <= id_ < self.vocabulary_size)
