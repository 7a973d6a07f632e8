"""What OpenAI's two completion routes share."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from pydantic import Field

from sagetext.contract.request.form import ANY_VALUE, Form
from sagetext.contract.request.output_format import OutputFormat
from sagetext.contract.sse import DONE
from sagetext.engine.requests import Delta, GenerationRequest
from sagetext.server.generating.text_model import TextModel, rewording_overflow
from sagetext.server.protocols import fields
from sagetext.server.state import Call, ServerState
from sagetext.server.work import Generation, Output

# What OpenAI sends for a token of no probability, as JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_FINISH_REASONS = {None: None, "length": "length", "stop": "stop", "end_of_text": "stop"}


class StreamOptions(fields.Body):
    form = Form(unsupported={"include_obfuscation": ANY_VALUE})

    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Put `usage` on every chunk.")


class OpenAIRequest(fields.Body):
    model: str | None = Field(None, description="One of `/v1/models`. A lone one takes any.")
    stream_options: StreamOptions = Field({}, validate_default=True)
    user: str | None = Field(None, description="Identifies the caller's user; changes no output.")
    return_token_ids: bool = False


def in_openai_words(model: TextModel) -> AbstractContextManager[None]:
    """Clients recognise an overflow by phrases in its message, and do not read `code`.

    LiteLLM looks for OpenAI's first sentence, and LangChain for "prompt is too long".
    """
    limit = f"This model's maximum context length is {model.info.context_length} tokens."
    return rewording_overflow(before=f"{limit} The prompt is too long: ")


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
        output_format: OutputFormat | None,
        strip: bool = False,
    ) -> None:
        stream = body.options.get("stream", False)
        super().__init__(
            state.model, requests, stream=stream, strip=strip, output_format=output_format
        )
        self._reveals_ids = body.return_token_ids
        self._stream_options = body.stream_options
        self._head = {
            "id": f"{self.id_prefix}-{call.request_id}",
            "object": self.chunk_object if stream else self.reply_object,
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
        usage = {"usage": self._usage()} if self._stream_options.continuous_usage_stats else {}
        return [{**self._head, "choices": [self._choice(delta, first=first)], **usage}]

    def closing(self) -> Iterable[Any]:
        if self._stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}
        yield DONE

    def _choice(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        output = self.outputs[delta.index]
        choice = {
            "index": delta.index,
            "finish_reason": _FINISH_REASONS[delta.finish_reason],
            **self.content(delta, output, first=first),
        }
        if self._reveals_ids:
            choice["prompt_token_ids"] = output.request.prompt_ids if first else None
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _usage(self) -> dict[str, Any]:
        return {
            **self.usage,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)


def spelled(token: int, output: Output, model: TextModel) -> bytes | None:
    """The bytes that a generated token adds to its reply. None for one that the reply omits."""
    request = output.request
    ends = token in request.stop_ids or (token in model.info.eos_ids and not request.ignore_eos)
    hidden = request.skip_special_tokens and token in model.token_texts.special_ids
    return None if ends or hidden else model.token_texts.bytes(token)
