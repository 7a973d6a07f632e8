"""Which protocol answers a request."""

from collections.abc import Callable
from typing import Any

from sagetext.contract.errors import ApiError
from sagetext.contract.routes import GETTEXT, ROUTES, Route, find_route
from sagetext.server.protocols import (
    chat,
    gettext,
    huggingface,
    kserve,
    predict,
    tokenizer,
)
from sagetext.server.protocols.openai import chat as openai_chat
from sagetext.server.protocols.openai import completions as openai_completions
from sagetext.server.protocols.openai import models, responses
from sagetext.server.state import Call, ServerState
from sagetext.server.work import Work

# By the route's name. The proxy answers the others itself.
PLANNERS: dict[str, Callable[[ServerState, Call], Work]] = {
    "gettext": gettext.plan,
    "completions": openai_completions.plan,
    "chat_completions": openai_chat.plan,
    "models": models.list_models,
    "model": models.describe_model,
    "responses": responses.plan,
    "generate": huggingface.plan,
    "generate_stream": huggingface.plan_stream,
    "tokenize": tokenizer.tokenize,
    "detokenize": tokenizer.detokenize,
    "tokenizer_info": tokenizer.describe_tokenizer,
    "chat": chat.plan,
    "predict": predict.plan,
    "kserve_server": kserve.describe_server,
    "kserve_live": kserve.live,
    "kserve_ready": kserve.ready,
    "kserve_model": kserve.describe_model,
    "kserve_model_ready": kserve.model_ready,
    "kserve_infer": kserve.infer,
}
SERVED_ROUTES = tuple(route for route in ROUTES if route.name in PLANNERS)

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
    if body.keys() == {"input"} and (state.handler or state.classifier):
        return "/predict"
    for field, path in _TELLING_FIELDS.items():
        if field in body:
            return path
    known = ", ".join(f"`{field}` as on {path}" for field, path in _TELLING_FIELDS.items())
    raise ApiError(400, f"The body has no prompt. Send one of: {known}.")
