"""What OpenAI's two completion routes share, and `/v1/models`."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from sagetext.contract.errors import ApiError
from sagetext.contract.sse import DONE
from sagetext.engine.requests import Delta, GenerationRequest, Sampling
from sagetext.server import fields
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import TextModel
from sagetext.server.work import Answer, Generation, Output, Work

MAX_BIASES = 1024
# What OpenAI sends for a token of no probability, as JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_FINISH_REASONS = {None: None, "length": "length", "stop": "stop", "end_of_text": "stop"}

_Bias = Annotated[float, Field(ge=-100, le=100), fields.Number]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class StreamOptions(fields.Body):
    unsupported: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False


class OpenAIRequest(fields.Body):
    model: str | None = Field(None, description="Any name: a deployment serves one model.")
    n: fields.Sequences = 1
    temperature: fields.Temperature = 1.0
    top_p: fields.Probability = 1.0
    presence_penalty: fields.Penalty = 0.0
    frequency_penalty: fields.Penalty = 0.0
    logit_bias: dict[_TokenId, _Bias] = Field({}, max_length=MAX_BIASES)
    seed: fields.Seed | None = None
    stop: fields.StopStrings = Field([])
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="Identifies the caller's user; changes no output.")
    # These are vLLM's additions.
    top_k: Annotated[int, Field(ge=-1, le=1_000_000), fields.Number] = 0
    repetition_penalty: fields.RepetitionPenalty = 1.0
    min_tokens: fields.Count = 0
    ignore_eos: bool = False
    return_token_ids: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, value: Any) -> Any:
        # pydantic would first list an error for each entry.
        if isinstance(value, dict) and len(value) > MAX_BIASES:
            raise ValueError(f"should have at most {MAX_BIASES} items")
        return value

    def applied(self, model: TextModel, request: GenerationRequest) -> GenerationRequest:
        """`request`, with these fields added to what it has."""
        sampling = Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
        )
        if self.min_tokens > request.max_new_tokens:
            message = f"`min_tokens` is above `max_tokens`, {request.max_new_tokens}. Lower it."
            raise ApiError(400, message, field="min_tokens")
        shortest = max(request.min_new_tokens, self.min_tokens)
        return replace(
            request,
            sampling=model.settle(sampling),
            sequences=self.n,
            stop_strings=(*request.stop_strings, *self.stop),
            min_new_tokens=min(shortest, request.max_new_tokens),
            ignore_eos=self.ignore_eos,
        )


class OpenAIGeneration(Generation):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        state: ServerState,
        call: Call,
        body: OpenAIRequest,
        requests: Sequence[GenerationRequest],
        *,
        strip: bool = False,
    ) -> None:
        super().__init__(state.model, requests, stream=body.stream, strip=strip)
        self._reveals_ids = body.return_token_ids
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{call.request_id}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": state.name,
            "system_fingerprint": f"{self.model.info.weights}-{self.model.info.precision}",
        }

    @abstractmethod
    def content(self, delta: Delta, output: Output, *, first: bool) -> dict[str, Any]:
        """The route's own part of a choice. An unstreamed choice is one large first piece."""

    def reply(self) -> dict[str, Any]:
        wholes = (
            Delta(index, one.text, tuple(one.tokens), one.finish_reason, one.prompt_tokens)
            for index, one in enumerate(self.outputs)
        )
        choices = [self._choice(whole, first=True) for whole in wholes]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterable[Any]:
        first = self.outputs[delta.index].pieces == 1
        return [{**self._head, "choices": [self._choice(delta, first=first)]}]

    def closing(self) -> Iterable[Any]:
        if self._streams_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}
        yield DONE

    def _choice(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        output = self.outputs[delta.index]
        choice = {
            "index": delta.index,
            **self.content(delta, output, first=first),
            "finish_reason": _FINISH_REASONS[delta.finish_reason],
        }
        if self._reveals_ids:
            choice["prompt_token_ids"] = output.request.prompt_ids if first else None
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)


def list_models(state: ServerState, call: Call) -> Work:
    model = {"id": state.name, "object": "model", "created": state.since, "owned_by": "sagetext"}
    if state.generator:
        model["max_model_len"] = state.generator.info.context_length
    return Answer({"object": "list", "data": [model]})
