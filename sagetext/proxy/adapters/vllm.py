"""vLLM, which speaks OpenAI's protocol."""

import json
from collections.abc import Iterator
from typing import Any

from sagetext.contract import attributes, sse
from sagetext.contract.request.defaults import with_defaults
from sagetext.contract.request.field import OPENAI
from sagetext.contract.request.form import refusal
from sagetext.contract.request.forms import CHAT_COMPLETIONS, COMPLETIONS, OUTPUT_FORMAT
from sagetext.contract.request.output_format import OutputFormat
from sagetext.contract.request.table import FIELDS, takes
from sagetext.proxy.adapters.base import Call
from sagetext.proxy.adapters.generation import Generation, Piece, passed_values
from sagetext.proxy.adapters.replies import encode, reading_reply
from sagetext.proxy.adapters.translating import TranslatingAdapter
from sagetext.proxy.adapters.vllm_chunks import join_chunks
from sagetext.proxy.endpoint import Endpoint
from sagetext.proxy.failures import ContainerError, broken_stream

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
_MAX_TEMPERATURE = 2

# The fields that reach vLLM unread. It only logs one that it does not know, so a misspelt one has
# to be caught here.
_ITS_OWN = (
    *("model", "user", "logprobs", "prompt_logprobs", "echo", "stream_options", "stop_token_ids"),
    *("add_special_tokens", "return_token_ids", "return_tokens_as_token_ids"),
    *("response_format", "structured_outputs"),
)
_FOR_CHAT = (
    *("messages", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
_ROUTES = {
    _COMPLETIONS: (COMPLETIONS.without(*_ITS_OWN), (*_ITS_OWN, "prompt")),
    _CHAT: (CHAT_COMPLETIONS.without(*_ITS_OWN), (*_ITS_OWN, *_FOR_CHAT)),
}


class VllmAdapter(TranslatingAdapter):
    backend = "vllm"
    other_routes = (_COMPLETIONS, _CHAT)
    constrains = True

    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        if call.route.path not in _ROUTES:
            return super().answer(call, endpoint)
        request = self._openai_request(call)
        if call.wants_stream:
            return _relay(_chunks(endpoint, call.route.path, request))
        if not endpoint.needs_stream:
            return endpoint.invoke(encode(request), attributes=_route(call.route.path))
        # SageMaker cuts an unstreamed invocation at 60 s.
        request["stream_options"] = {"include_usage": True}
        with reading_reply(self.backend):
            return encode(join_chunks(_chunks(endpoint, call.route.path, request)))

    def _openai_request(self, call: Call) -> dict[str, Any]:
        form, others = _ROUTES[call.route.path]
        options = form.read(call.payload, others=others)
        configured = self._config.generation
        # A deployment has one model, whatever a client calls it.
        request = {name: call.payload.get(name) for name in others if name != "model"}
        values = with_defaults(
            options,
            route={},
            saved={},
            configured=configured,
            constrained=any(map(request.get, ("response_format", "structured_outputs", "tools"))),
        )
        passed_values(values, options, self.backend)
        for name in (*configured, *options):
            if name in FIELDS and name in options.spellings and takes(self.backend, name):
                request[options.spellings[name]] = values[name]
        if not values["do_sample"]:
            request["temperature"] = 0
        if output_format := options.get(OUTPUT_FORMAT):
            request["structured_outputs"] = _structured(output_format)
        return {name: value for name, value in request.items() if value is not None}

    def generate(self, generation: Generation, endpoint: Endpoint) -> Iterator[Piece]:
        for chunk in _chunks(endpoint, _COMPLETIONS, _completion_request(generation)):
            with reading_reply(self.backend):
                pieces = [_piece(choice) for choice in chunk["choices"]]
            yield from (piece for piece in pieces if piece.text or piece.finish_reason)


def _completion_request(generation: Generation) -> dict[str, Any]:
    if generation.sampling.temperature > _MAX_TEMPERATURE and not generation.greedy:
        raise refusal("temperature", f"should be {_MAX_TEMPERATURE} or less on the vllm backend")
    output_format = generation.output_format
    return {
        "prompt": generation.prompt,
        "max_tokens": generation.new_tokens,
        "n": generation.distinct_sequences,
        "temperature": 0 if generation.greedy else generation.sampling.temperature,
        "top_k": generation.sampling.top_k,
        "top_p": generation.sampling.top_p,
        "repetition_penalty": generation.sampling.repetition_penalty,
        "stop": list(generation.stops),
        "seed": generation.seed,
        "ignore_eos": generation.ignore_eos,
        "skip_special_tokens": not generation.ignore_eos,
        **{FIELDS[name].spelling(OPENAI): value for name, value in generation.passed.items()},
        **({"structured_outputs": _structured(output_format)} if output_format else {}),
    }


def _structured(output_format: OutputFormat) -> dict[str, Any]:
    return {output_format.kind: output_format.value}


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
