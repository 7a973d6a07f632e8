"""`/predict`: a user's handler, or a task other than generation."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from sagetext.contract.errors import ApiError
from sagetext.contract.tasks import CLASSIFICATION
from sagetext.server.predict_thread import Prediction
from sagetext.server.protocols import fields
from sagetext.server.protocols.embeddings import EmbeddingsRequest, Vectors, embedding_work
from sagetext.server.protocols.encoding import wrong_task
from sagetext.server.state import Call, ServerState
from sagetext.server.tasks.classification import Classifier
from sagetext.server.tasks.retrieval import Embedder
from sagetext.server.work import Work

Predictions = list[dict[str, Any]]


class PredictRequest(fields.Body):
    input: Any = Field(
        description="Any JSON for a handler. A text, or a list of them, for a classifier.",
        examples=["I really enjoyed this"],
    )


def plan(state: ServerState, call: Call) -> Work:
    handler, predictor = state.handler, state.predictor
    if handler:
        value = PredictRequest.read(call.body).input
        submit = state.predict_thread.submit
        return Prediction(
            lambda end: submit(lambda: handler.predict(value, end, call.cache_scope)),
            lambda output: {"output": output},
        )
    if predictor is None:
        raise ApiError(
            400, "This deployment has no `handler` or other `task`. POST to /gettext instead."
        )
    is_one = isinstance(call.body.get("input"), str)

    def word(predictions: Predictions) -> dict[str, Any]:
        return {"output": predictions[0] if is_one else predictions}

    def word_vectors(vectors: Vectors) -> dict[str, Any]:
        return word([{"embedding": vector} for vector in vectors.tolist()])

    if isinstance(predictor, Embedder):
        body = EmbeddingsRequest.read(call.body)
        if body.encoding_format != "float":
            raise ApiError(400, "Only /v1/embeddings gives base64. POST this there.")
        return embedding_work(state, body.input, "input", body, word_vectors)
    value = PredictRequest.read(call.body).input
    texts = [value] if is_one else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ApiError(400, "`input` should be a text, or a list of texts.", field="input")
    return classifying_work(state, texts, "input", word)


def classifying_work(
    state: ServerState, texts: list[str], field: str, word: Callable[[Predictions], Any]
) -> Work:
    classifier = state.predictor
    if not isinstance(classifier, Classifier):
        raise wrong_task(state, CLASSIFICATION)
    return state.predicting(classifier.classify, classifier.tokenize(texts, field), word)
