"""Text classification, with the results of transformers' pipeline."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from sagetext.contract.request.form import refusal
from sagetext.contract.tasks import CLASSIFICATION
from sagetext.engine.encoder.cores import Turns
from sagetext.engine.encoder.inputs import LONGEST_TOKEN, Encoded
from sagetext.engine.requests import EngineOptions
from sagetext.engine.resources import thread_count
from sagetext.host.extras import require_extra
from sagetext.server.options import ServerOptions
from sagetext.server.tasks.base import OutputTensor, Predictor
from sagetext.server.tasks.encoding import EncoderPredictor, EncoderTask

if TYPE_CHECKING:
    from sagetext.engine.encoder.model import Encoder
    from sagetext.models.folder import ModelFiles

MAX_TEXTS = 64
SCORE = "score"
_BATCH_SIZE = 8


class Classification(EncoderTask):
    task = CLASSIFICATION
    mark = "sagetext-classifier"

    def _open(self, files: "ModelFiles", options: ServerOptions, statistics: Any) -> Predictor:
        from sagetext.engine.encoder.model import runs_on_kernels

        if runs_on_kernels(files, self.task, options.engine):
            return super()._open(files, options, statistics)
        return _PipelineClassifier(files, options.engine)

    def _predictor(self, encoder: "Encoder", files: "ModelFiles") -> Predictor:
        return _TunedClassifier(encoder, files.config)


class Classifier(Predictor, ABC):
    task = CLASSIFICATION
    output_tensors = MappingProxyType(
        {"label": OutputTensor("BYTES"), "score": OutputTensor("FP32", SCORE)}
    )
    slice_tokens = 512

    def tokenize(self, texts: list[str], field: str = "input") -> list[Sized]:
        """Refuses texts that are too many or too long."""
        if not 1 <= len(texts) <= MAX_TEXTS:
            raise refusal(field, f"has {len(texts)} texts. Send 1 to {MAX_TEXTS}")
        return [self._checked(text, field) for text in texts]

    def _checked(self, text: str, field: str) -> Sized:
        if len(text) > self.max_tokens * LONGEST_TOKEN:
            size = f"{len(text)} characters"
        elif 0 < len(encoded := self._encode(text)) <= self.max_tokens:
            return encoded
        else:
            size = f"{len(encoded)} tokens"
        raise refusal(field, f"has a text of {size}. Send 1 to {self.max_tokens} tokens in each")

    @abstractmethod
    def _encode(self, text: str) -> Sized:
        """An input for `classify`, whose length is its count of tokens."""

    @abstractmethod
    def classify(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """The likeliest `label` of each input, with its `score`."""


class _TunedClassifier(Classifier, EncoderPredictor):
    def __init__(self, encoder: "Encoder", config: dict[str, Any]) -> None:
        super().__init__(encoder)
        self._labels, self._problem = config.get("id2label") or {}, config.get("problem_type")

    def _encode(self, text: str) -> Encoded:
        return self._reader.joined(*self._reader.ids([text]))

    def classify(self, inputs: Sequence[Encoded]) -> list[dict[str, Any]]:
        from sagetext.engine.encoder.pooling import ACTIVATIONS

        predictions = []
        for logits in self._encoder.run(inputs):
            best = int(logits.argmax())
            if self._problem == "regression":
                score = logits[best]
            elif self._problem == "multi_label_classification" or len(logits) == 1:
                score = ACTIVATIONS["Sigmoid"](logits)[best]
            else:
                score = 1 / np.exp(logits - logits[best]).sum()
            label = self._labels.get(str(best), f"LABEL_{best}")
            predictions.append({"label": label, "score": float(score)})
        return predictions


@dataclass(frozen=True)
class _CountedText:
    text: str
    tokens: int

    def __len__(self) -> int:
        return self.tokens


class _PipelineClassifier(Classifier):
    """transformers' pipeline also knows the tokenizers that exist only as Python code."""

    def __init__(self, files: "ModelFiles", options: EngineOptions) -> None:
        require_extra("torch", f"Classifying with a {files.config['model_type']} model")
        import torch
        from transformers import pipeline

        from sagetext.engine.encoder.on_torch import take_turns
        from sagetext.models.fingerprint import fingerprint

        torch.set_num_threads(thread_count(options))
        self.weights = fingerprint(files)
        self._pipeline = pipeline(
            CLASSIFICATION.name,
            model=str(files.folder),
            device=options.device,
            dtype=torch.float32,
            trust_remote_code=False,
        )
        # The pipeline switches its own tokenizer's padding on and off, so counting takes a copy.
        self._tokenizer, self._counting = copy.deepcopy(self._pipeline.tokenizer), threading.Lock()
        self._turns = Turns()
        if options.device == "cpu":
            take_turns(self._pipeline.model, self._turns)
        limits = (
            self._tokenizer.model_max_length,
            getattr(self._pipeline.model.config, "max_position_embeddings", None),
            options.max_prompt_tokens,
        )
        self.max_tokens = min(limit for limit in limits if limit)

    def _encode(self, text: str) -> _CountedText:
        with self._counting:
            return _CountedText(text, len(self._tokenizer(text, verbose=False)["input_ids"]))

    def classify(self, inputs: Sequence[_CountedText]) -> list[dict[str, Any]]:
        texts = [one.text for one in inputs]
        # Texts share a batch by padding, which a model such as GPT-2 has no token for.
        pads = self._tokenizer.pad_token and self._pipeline.model.config.pad_token_id is not None
        with self._turns:
            return list(self._pipeline(texts, batch_size=_BATCH_SIZE if pads else 1))
