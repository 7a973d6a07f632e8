"""OpenAI's `/v1/embeddings`, and Text Embeddings Inference's `/embed`."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from sagetext.contract.request.form import ANY_VALUE, Form, refusal
from sagetext.contract.request.values import BadValueError
from sagetext.contract.tasks import EMBEDDING
from sagetext.server.protocols import fields
from sagetext.server.protocols.encoding import EncodingRequest, Texts, advising, wrong_task
from sagetext.server.state import Call, ServerState
from sagetext.server.tasks.retrieval import Embedder
from sagetext.server.work import Work

Vectors = NDArray[np.float32]

# The most that a reply spends on one number, as in "-1.2345678901234567e-05, ".
_BYTES_PER_NUMBER = {"float": 25, "base64": 16 / 3}
# On the members around a vector, and on those of the whole reply with Lambda's envelope.
_BYTES_PER_VECTOR, _BYTES_PER_REPLY = 80, 4096


def _texts(value: Any) -> Any:
    """Ids are refused even where they are in range, since nothing shows whose they are."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise BadValueError("should be a text, or a list of texts")
    first = value[0] if value else None
    if isinstance(first[0] if isinstance(first, list) and first else first, int):
        raise BadValueError(
            "holds token ids, which may be another tokenizer's and would then give a wrong vector. "
            "Send text. In LangChain, pass `check_embedding_ctx_length=False, chunk_size=64` to "
            "OpenAIEmbeddings"
        )
    return value


_TextOrTexts = Annotated[Texts, BeforeValidator(_texts, json_schema_input_type=str | Texts)]


class VectorOptions(EncodingRequest):
    dimensions: fields.Positive | None = Field(
        None, description="Keep the first so many. It suits a model that was trained for it."
    )
    prompt_name: str | None = Field(
        None, description="One of the model's saved prompts, such as query or document."
    )


class EmbeddingsRequest(VectorOptions):
    form = Form(unsupported={"user": ANY_VALUE})

    input: _TextOrTexts = Field(examples=[["The dog barked.", "A cat slept."]])
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="base64 holds little-endian 32-bit floats."
    )


class EmbedRequest(VectorOptions):
    form = Form(unsupported={"encoding_format": ("float",), "parameters": ({},)})

    inputs: _TextOrTexts = Field(examples=[["The dog barked.", "A cat slept."]])
    normalize: bool = Field(True, description="False gives the vectors as the model leaves them.")


def plan_openai(state: ServerState, call: Call) -> Work:
    body = EmbeddingsRequest.read(call.body)

    def word(vectors: Vectors) -> dict[str, Any]:
        written = map(_base64, vectors) if body.encoding_format == "base64" else vectors.tolist()
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(written)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), work.prompt_tokens)
        return {"object": "list", "model": state.name, "data": data, "usage": usage}

    work = embedding_work(state, body.input, "input", body, word, encoding=body.encoding_format)
    return work


def plan_tei(state: ServerState, call: Call) -> Work:
    body = EmbedRequest.read(call.body)
    return embedding_work(
        state, body.inputs, "inputs", body, np.ndarray.tolist, normalize=body.normalize
    )


def embedding_work(
    state: ServerState,
    texts: list[str],
    field: str,
    options: VectorOptions,
    word: Callable[[Vectors], Any],
    *,
    encoding: str = "float",
    normalize: bool = False,
) -> Work:
    """`normalize` gives unit length even where the model does not."""
    embedder = state.predictor
    if not isinstance(embedder, Embedder):
        raise wrong_task(state, EMBEDDING)
    dimensions = options.dimensions or embedder.dimensions
    if dimensions > embedder.dimensions:
        raise refusal("dimensions", f"should be at most the model's own, {embedder.dimensions}")
    reply_bytes = _reply_bytes(len(texts), dimensions, encoding, field, state.max_reply_bytes)
    with advising():
        inputs = embedder.tokenize(
            texts, prompt_name=options.prompt_name, truncate=options.truncation, field=field
        )
    normalize = normalize or (embedder.normalizes and dimensions < embedder.dimensions)

    def finish(rows: list[Vectors]) -> Any:
        vectors = np.stack(rows)[:, :dimensions]
        # JSON refuses such a number, but base64 would carry it into the caller's index.
        if not np.isfinite(vectors).all():
            raise FloatingPointError("The model gave a vector that is not finite.")
        if normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return word(vectors)

    return state.predicting(embedder.embed, inputs, finish, reply_bytes)


def _reply_bytes(count: int, dimensions: int, encoding: str, field: str, limit: int) -> int:
    """Refuses, before any work, a reply that AWS could not carry."""
    each = round(dimensions * _BYTES_PER_NUMBER[encoding]) + _BYTES_PER_VECTOR
    most = (limit - _BYTES_PER_REPLY) // each
    if count > most:
        raise refusal(
            field,
            f"has {count:,} texts, whose vectors could pass the {limit:,} bytes that "
            f"SageMaker and Lambda can carry. Send at most {most:,} in a request",
        )
    return count * each


def _base64(vector: Vectors) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
