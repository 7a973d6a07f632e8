"""Which protocol answers a request."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sagetext.contract.errors import ApiError
from sagetext.contract.routes import GETTEXT, ROUTES, Route, find_route
from sagetext.server.protocols import (
    chat,
    embeddings,
    gettext,
    huggingface,
    kserve,
    predict,
    rerank,
    tokenizer,
)
from sagetext.server.protocols.fields import Body
from sagetext.server.protocols.openai import chat as openai_chat
from sagetext.server.protocols.openai import completions, models, responses
from sagetext.server.protocols.openai.responses_input import ResponsesRequest
from sagetext.server.state import Call, ServerState
from sagetext.server.tasks.retrieval import Embedder
from sagetext.server.work import Work


class Operation(NamedTuple):
    plan: Callable[[ServerState, Call], Work]
    # These two describe the route in the OpenAPI document.
    summary: str
    request: type[Body] | None = None


# By the route's name. The proxy answers the others itself.
OPERATIONS = {
    "gettext": Operation(gettext.plan, "Continue a prompt", gettext.GetTextRequest),
    "chat": Operation(chat.plan, "Answer a message in a dialogue", chat.ChatRequest),
    "predict": Operation(predict.plan, "Run the handler or the classifier", predict.PredictRequest),
    "tokenize": Operation(
        tokenizer.tokenize, "A text's or a conversation's token ids", tokenizer.TokenizeRequest
    ),
    "detokenize": Operation(
        tokenizer.detokenize, "The text of token ids", tokenizer.DetokenizeRequest
    ),
    "tokenizer_info": Operation(
        tokenizer.describe_tokenizer, "The tokenizer's special tokens and chat template"
    ),
    "completions": Operation(
        completions.plan, "OpenAI's completions", completions.CompletionRequest
    ),
    "chat_completions": Operation(
        openai_chat.plan, "OpenAI's chat completions", openai_chat.ChatCompletionRequest
    ),
    "responses": Operation(responses.plan, "OpenAI's responses", ResponsesRequest),
    "models": Operation(models.list_models, "OpenAI's list of models"),
    "model": Operation(models.describe_model, "OpenAI's description of a model"),
    "generate": Operation(
        huggingface.plan, "Hugging Face's text generation", huggingface.GenerateRequest
    ),
    "generate_stream": Operation(
        huggingface.plan_stream,
        "Hugging Face's streamed text generation",
        huggingface.GenerateRequest,
    ),
    "embeddings": Operation(
        embeddings.plan_openai, "OpenAI's embeddings", embeddings.EmbeddingsRequest
    ),
    "embed": Operation(
        embeddings.plan_tei, "Text Embeddings Inference's embeddings", embeddings.EmbedRequest
    ),
    "cohere_rerank": Operation(rerank.plan_cohere, "Cohere's rerank", rerank.CohereRerankRequest),
    "jina_rerank": Operation(rerank.plan_jina, "Jina's rerank", rerank.JinaRerankRequest),
    "rerank": Operation(
        rerank.plan_tei, "Text Embeddings Inference's rerank", rerank.RerankRequest
    ),
    "kserve_server": Operation(kserve.describe_server, "KServe's server metadata"),
    "kserve_live": Operation(kserve.live, "KServe's liveness"),
    "kserve_ready": Operation(kserve.ready, "KServe's readiness"),
    "kserve_model": Operation(kserve.describe_model, "KServe's model metadata"),
    "kserve_model_ready": Operation(kserve.model_ready, "KServe's model readiness"),
    "kserve_infer": Operation(kserve.infer, "KServe's inference", kserve.InferRequest),
}
SERVED_ROUTES = tuple(route for route in ROUTES if route.name in OPERATIONS)

_TELLING_FIELDS = {
    "input": GETTEXT.path,
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "inputs": "/generate",
    "text": "/chat",
}


def route_at(path: str) -> Route:
    """Whatever its method, since SageMaker turns every call into a POST. Raises a 404."""
    found = (route for route in SERVED_ROUTES if route.parameters(path) is not None)
    return next(found, None) or find_route("POST", path, SERVED_ROUTES)


def recognise(body: dict[str, Any], state: ServerState) -> str:
    """The path for a body that came to `/invocations` with no route."""
    inputs = body.get("inputs")
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], dict):
        return f"/v2/models/{state.name}/infer"
    if body.keys() == {"input"} and (state.handler or state.predictor):
        return "/predict"
    if "query" in body and body.keys() & {"texts", "documents"}:
        return "/rerank"
    if isinstance(state.predictor, Embedder) and body.keys() & {"input", "inputs"}:
        return "/v1/embeddings" if "input" in body else "/embed"
    for field, path in _TELLING_FIELDS.items():
        if field in body:
            return path
    known = ", ".join(f"`{field}` as on {path}" for field, path in _TELLING_FIELDS.items())
    raise ApiError(400, f"The body has no prompt. Send one of: {known}.")
