"""Reranking as Cohere, Jina and Text Embeddings Inference ask for it."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from sagetext.contract.limits import MAX_TEXTS
from sagetext.contract.request.form import ANY_VALUE, Form
from sagetext.contract.tasks import RERANK
from sagetext.server.protocols import fields
from sagetext.server.protocols.encoding import EncodingRequest, Texts, advising, wrong_task
from sagetext.server.state import Call, ServerState
from sagetext.server.tasks.retrieval import Reranker
from sagetext.server.work import Work

_EXAMPLE = ["Paris is the capital of France.", "A cat slept."]


def _text_of(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | dict[str, Any])]


class _Query(EncodingRequest):
    query: str = Field(examples=["What is the capital of France?"])


class _Documents(_Query):
    top_n: fields.Positive | None = Field(None, description="Give only the best so many.")
    max_tokens_per_doc: fields.Positive | None = Field(
        None, description="Cut each document to this, and further if the model needs it."
    )


class CohereRerankRequest(_Documents):
    form = Form(unsupported={"priority": ANY_VALUE, "return_documents": (False,)})

    documents: Texts = Field(examples=[_EXAMPLE])


class JinaRerankRequest(_Documents):
    # Cohere's first version has this path too.
    form = Form(unsupported={"rank_fields": (["text"],), "max_chunks_per_doc": (1,)})

    documents: list[Document] = Field(
        min_length=1,
        max_length=MAX_TEXTS,
        fail_fast=True,
        description="Texts, or objects that have a `text`.",
        examples=[_EXAMPLE],
    )
    return_documents: bool = True


class RerankRequest(_Query):
    """A body that has `documents` and no `texts` is read as on /v1/rerank."""

    texts: Texts = Field(examples=[_EXAMPLE])
    raw_scores: bool = Field(False, description="Give the logits, and not their sigmoids.")
    return_text: bool = False


class _Ranked(NamedTuple):
    position: int
    logit: float
    # What sentence-transformers gives for the pair.
    activated: float

    @property
    def sigmoid(self) -> float:
        return float(np.exp(-np.logaddexp(0, -self.logit)))


def plan_cohere(state: ServerState, call: Call) -> Work:
    body = CohereRerankRequest.read(call.body)

    def word(ranking: list[_Ranked]) -> dict[str, Any]:
        results = [
            {"index": one.position, "relevance_score": one.sigmoid} for one in ranking[: body.top_n]
        ]
        meta = {"tokens": {"input_tokens": work.prompt_tokens}}
        return {"id": call.request_id, "results": results, "meta": meta}

    # Cohere's SDK has no other way to ask for truncation.
    with advising("`max_tokens_per_doc`"):
        work = _ranking(state, body, body.documents, "documents", word, body.max_tokens_per_doc)
    return work


def plan_jina(state: ServerState, call: Call) -> Work:
    body = JinaRerankRequest.read(call.body)

    def result(one: _Ranked) -> dict[str, Any]:
        shown = (
            {"document": {"text": body.documents[one.position]}} if body.return_documents else {}
        )
        return {"index": one.position, "relevance_score": one.activated, **shown}

    def word(ranking: list[_Ranked]) -> dict[str, Any]:
        results = list(map(result, ranking[: body.top_n]))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), work.prompt_tokens)
        return {"id": call.request_id, "model": state.name, "results": results, "usage": usage}

    with advising():
        work = _ranking(state, body, body.documents, "documents", word, body.max_tokens_per_doc)
    return work


def plan_tei(state: ServerState, call: Call) -> Work:
    if "documents" in call.body and "texts" not in call.body:
        return plan_jina(state, call)
    body = RerankRequest.read(call.body)

    def result(one: _Ranked) -> dict[str, Any]:
        shown = {"text": body.texts[one.position]} if body.return_text else {}
        score = one.logit if body.raw_scores else one.sigmoid
        return {"index": one.position, "score": score, **shown}

    with advising():
        return _ranking(state, body, body.texts, "texts", lambda ranking: [*map(result, ranking)])


def _ranking(
    state: ServerState,
    body: _Query,
    documents: list[str],
    field: str,
    word: Callable[[list[_Ranked]], Any],
    max_document_tokens: int | None = None,
) -> Work:
    """`word` gets the best document first. Those that tie keep their order."""
    reranker = state.predictor
    if not isinstance(reranker, Reranker):
        raise wrong_task(state, RERANK)
    inputs = reranker.tokenize(
        body.query,
        documents,
        truncate=body.truncation_direction if max_document_tokens else body.truncation,
        max_document_tokens=max_document_tokens,
        field=field,
    )

    def finish(results: list[np.float32]) -> Any:
        logits = np.array(results, np.float32)
        scores = zip(logits.tolist(), reranker.activate(logits).tolist(), strict=True)
        ranking = (_Ranked(position, *pair) for position, pair in enumerate(scores))
        return word(sorted(ranking, key=lambda one: -one.logit))

    return state.predicting(reranker.logits, inputs, finish, sum(map(len, documents)))
