"""vLLM, which speaks OpenAI's protocol."""

import json
from collections.abc import Iterator
from typing import Any

from sagetext.contract import attributes, sse
from sagetext.contract.limits import MAX_SEQUENCES
from sagetext.proxy.adapters.base import Call
from sagetext.proxy.adapters.fields import Fields, invalid
from sagetext.proxy.adapters.generation import Generation, Piece
from sagetext.proxy.adapters.replies import encode, reading_reply
from sagetext.proxy.adapters.translating import TranslatingAdapter
from sagetext.proxy.adapters.vllm_chunks import join_chunks
from sagetext.proxy.endpoint import Endpoint
from sagetext.proxy.failures import ContainerError, broken_stream

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
_MAX_TEMPERATURE = 2

# vLLM only logs a field that it does not know, so a misspelt one has to be caught here.
_SHARED_FIELDS = (
    *("model", "max_tokens", "n", "temperature", "top_p", "stop", "seed", "logprobs", "user"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "stream", "stream_options", "echo"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens", "stop_token_ids"),
    *("response_format", "structured_outputs", "prompt_logprobs", "return_token_ids"),
    *("add_special_tokens", "skip_special_tokens", "return_tokens_as_token_ids"),
)
_FIELDS = {
    _COMPLETIONS: (*_SHARED_FIELDS, "prompt"),
    _CHAT: (*_SHARED_FIELDS, "messages", "max_completion_tokens", "top_logprobs"),
}


class VllmAdapter(TranslatingAdapter):
    backend = "vllm"
    other_routes = (_COMPLETIONS, _CHAT)

    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        if call.route.path not in _FIELDS:
            return super().answer(call, endpoint)
        fields = Fields(call.payload, _FIELDS[call.route.path])
        fields.count("n", 1, low=1, high=MAX_SEQUENCES)
        # A deployment has one model, whatever a client calls it.
        request = {name: value for name, value in fields.given.items() if name != "model"}
        if fields.flag("stream"):
            return _relay(_chunks(endpoint, call.route.path, request))
        if not endpoint.needs_stream:
            return endpoint.invoke(encode(request), attributes=_route(call.route.path))
        # SageMaker cuts an unstreamed invocation at 60 s.
        request["stream_options"] = {"include_usage": True}
        with reading_reply(self.backend):
            return encode(join_chunks(_chunks(endpoint, call.route.path, request)))

    def generate(self, generation: Generation, endpoint: Endpoint) -> Iterator[Piece]:
        for chunk in _chunks(endpoint, _COMPLETIONS, _completion_request(generation)):
            with reading_reply(self.backend):
                pieces = [_piece(choice) for choice in chunk["choices"]]
            yield from (piece for piece in pieces if piece.text or piece.finish_reason)


def _completion_request(generation: Generation) -> dict[str, Any]:
    if generation.temperature > _MAX_TEMPERATURE and not generation.greedy:
        raise invalid("temperature", f"{_MAX_TEMPERATURE} or less on the vllm backend")
    return {
        "prompt": generation.prompt,
        "max_tokens": generation.new_tokens,
        "n": generation.distinct_sequences,
        "temperature": 0 if generation.greedy else generation.temperature,
        "top_k": generation.top_k,
        # vLLM refuses 0 even where it draws nothing.
        "top_p": generation.top_p or 1.0,
        "repetition_penalty": generation.repetition_penalty,
        "stop": list(generation.stops),
        "seed": generation.seed,
        "ignore_eos": generation.ignore_eos,
        "skip_special_tokens": not generation.ignore_eos,
    }


def _piece(choice: dict[str, Any]) -> Piece:
    reason = choice.get("finish_reason")
    # `stop_reason` holds the stop string, where one was the cause.
    if reason == "stop" and not isinstance(choice.get("stop_reason"), str):
        reason = "end_of_text"
    return Piece(choice["index"], choice["text"], reason)


def _route(path: str) -> dict[str, str]:
    """AWS's middleware reads a route up to the next comma or space, so it has to go alone."""
    return {attributes.ROUTE: path}


def _chunks(endpoint: Endpoint, path: str, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    parts = endpoint.stream(encode(request | {"stream": True}), attributes=_route(path))
    with reading_reply(VllmAdapter.backend):
        for event in sse.decode_events(parts):
            if event == sse.DONE:
                return
            if "error" in event:
                raise ContainerError(int(event["error"].get("code") or 500), json.dumps(event))
            yield event
    raise broken_stream()


def _relay(chunks: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    yield from map(sse.encode_event, chunks)
    yield sse.encode_event(sse.DONE)
