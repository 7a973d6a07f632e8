"""Embedding and reranking, with the results of sentence-transformers."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sagetext.contract.errors import ApiError, SagetextError, did_you_mean
from sagetext.contract.request.form import refusal
from sagetext.contract.tasks import EMBEDDING, RERANK
from sagetext.engine.encoder.inputs import Encoded, Truncation, cut, shares
from sagetext.server.tasks.base import OutputTensor, Predictor
from sagetext.server.tasks.encoding import EncoderPredictor, EncoderTask, too_long

if TYPE_CHECKING:
    from sagetext.engine.encoder.model import Encoder
    from sagetext.engine.encoder.reading import Reader
    from sagetext.models.folder import ModelFiles


class Embedding(EncoderTask):
    task = EMBEDDING
    mark = "sagetext-embedder"

    def _predictor(self, encoder: "Encoder", files: "ModelFiles") -> Predictor:
        return Embedder(encoder)


class Reranking(EncoderTask):
    task = RERANK
    mark = "sagetext-reranker"

    def _predictor(self, encoder: "Encoder", files: "ModelFiles") -> Predictor:
        if (count := len(encoder.run([encoder.reader.joined([0], [0])])[0])) != 1:
            raise SagetextError(
                f"{files.folder} gives {count} scores for a pair, and reranking needs one. "
                "Use a cross-encoder with one label."
            )
        return Reranker(encoder)


class Embedder(EncoderPredictor):
    task = EMBEDDING
    output_tensors = MappingProxyType({"embedding": OutputTensor("FP32", "embedding")})

    def __init__(self, encoder: "Encoder") -> None:
        super().__init__(encoder)
        # What goes before a text, by name.
        self.prompts = {"query": "", "document": "", **self._steps.prompts}
        # Whether its vectors have unit length.
        self.normalizes = bool(self._steps.later) and self._steps.later[-1].kind == "Normalize"
        self.dimensions = len(encoder.run([self._reader.joined([0])])[0][: self._steps.dimensions])

    def tokenize(
        self,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate: Truncation | None = None,
        field: str = "input",
    ) -> list[Encoded]:
        """Refuses an unknown prompt, and unless it may truncate, a text that is too long.

        With no `prompt_name`, a text gets the model's default prompt, if there is one.
        """
        if prompt_name is not None and prompt_name not in self.prompts:
            hint = did_you_mean(prompt_name, list(self.prompts))
            raise refusal("prompt_name", f"is {prompt_name[:100]!r}. {hint}")
        reader, side = self._reader, truncate or "right"
        prompt = self._steps.default_prompt if prompt_name is None else self.prompts[prompt_name]
        if not truncate:
            _refuse_huge(reader, texts, field)
        (prompt_ids,), room = reader.ids([prompt]), reader.room(1)
        unpooled = reader.prompt_tokens(prompt) if prompt and not self._steps.pools_prompt else 0
        inputs = []
        for index, ids in enumerate(reader.ids((prompt + text for text in texts), side)):
            if len(ids) > room and not truncate:
                size = f"{len(reader.joined(ids))} tokens"
                raise too_long(f"{field}[{index}]", field, size, self.max_tokens)
            # The prompt stays, whichever end of the text goes.
            start = prompt_ids[:room] if len(ids) > room and side == "left" else []
            kept = start + cut(ids, room - len(start), side)
            if not (encoded := reader.joined(kept, unpooled=unpooled)):
                raise ApiError(400, f"`{field}[{index}]` has no tokens.", field=field)
            inputs.append(encoded)
        return inputs

    def embed(self, inputs: Sequence[Encoded]) -> NDArray[np.float32]:
        from sagetext.engine.encoder.pooling import unit

        vectors = self._encoder.run(inputs)
        if self._steps.dimensions:
            vectors = [vector[: self.dimensions] for vector in vectors]
            vectors = list(map(unit, vectors)) if self.normalizes else vectors
        return np.array(vectors, np.float32).reshape(len(inputs), self.dimensions)


class Reranker(EncoderPredictor):
    task = RERANK
    output_tensors = MappingProxyType({"score": OutputTensor("FP32", "score")})

    def tokenize(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: Truncation | None = None,
        max_document_tokens: int | None = None,
        field: str = "documents",
    ) -> list[Encoded]:
        """Refuses a pair that is too long, unless it may truncate the longer of the two.

        Before that, each document is cut to `max_document_tokens`.
        """
        reader, side, room = self._reader, truncate or "right", self._reader.room(2)
        (asked,) = reader.ids([self._steps.default_prompt + query], side)
        if not truncate and len(query) > reader.most_characters:
            raise too_long("query", "query", f"{len(query)} characters", self.max_tokens)
        if not truncate and len(asked) > room:
            size = f"{len(reader.joined(asked, []))} tokens"
            raise too_long("query", "query", size, self.max_tokens)
        if not truncate and not max_document_tokens:
            _refuse_huge(reader, documents, field)
        inputs = []
        for index, whole in enumerate(reader.ids(documents, side)):
            ids = cut(whole, max_document_tokens or len(whole), side)
            if len(asked) + len(ids) > room and not truncate:
                size = f"{len(reader.joined(asked, ids))} tokens with the query"
                raise too_long(f"{field}[{index}]", field, size, self.max_tokens)
            first, second = shares(len(asked), len(ids), room)
            if not (encoded := reader.joined(cut(asked, first, side), cut(ids, second, side))):
                raise ApiError(400, f"`{field}[{index}]` has no tokens.", field=field)
            inputs.append(encoded)
        return inputs

    def logits(self, inputs: Sequence[Encoded]) -> NDArray[np.float32]:
        return np.array(self._encoder.run(inputs), np.float32).reshape(len(inputs))

    def activate(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The scores of sentence-transformers: a sigmoid, unless the model names another."""
        from sagetext.engine.encoder.pooling import ACTIVATIONS

        return ACTIVATIONS[self._steps.activation](logits)


def _refuse_huge(reader: "Reader", texts: Sequence[str], field: str) -> None:
    for index, text in enumerate(texts):
        if len(text) > reader.most_characters:
            raise too_long(f"{field}[{index}]", field, f"{len(text)} characters", reader.max_tokens)
