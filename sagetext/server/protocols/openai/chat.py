"""`/v1/chat/completions`."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from sagetext.contract.errors import ApiError
from sagetext.engine.requests import Delta, GenerationRequest, Token
from sagetext.server import fields
from sagetext.server.dialogue import BOT, SYSTEM, Turn
from sagetext.server.protocols.openai.common import OpenAIGeneration, OpenAIRequest, finite
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import FieldNames
from sagetext.server.work import Output, Work

# A base model seldom stops by itself, and would fill its context until the deadline.
DEFAULT_LENGTH = 256
MAX_MESSAGES = 1024


class TextPart(fields.Body):
    type: Literal["text"]
    text: str


def _parts(value: Any) -> Any:
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if not isinstance(value, list) or not all(
        isinstance(part, dict) and part.get("type") == "text" for part in value
    ):
        raise ValueError("should be a text, or a list of text parts: this model reads nothing else")
    return value


class Message(fields.Body):
    # A reply's message comes back in the next request, with the empty fields that an SDK added.
    unsupported: ClassVar = dict.fromkeys(
        ("name", "refusal", "annotations", "audio", "function_call", "tool_calls", "tool_call_id"),
        ([],),
    )

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_parts, json_schema_input_type=str | list[TextPart]),
    ]

    @property
    def turn(self) -> Turn:
        role = SYSTEM if self.role == "developer" else self.role
        return Turn(role, "".join(part.text for part in self.content))


class ChatCompletionRequest(OpenAIRequest):
    unsupported: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False,),
        "functions": ([],),
        "function_call": ("none",),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "reasoning_effort": ("none",),
    }

    messages: list[Message] = Field(
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        examples=[[{"role": "user", "content": "Hello"}]],
    )
    max_completion_tokens: fields.Length | None = Field(None, description="256 by default.")
    max_tokens: fields.Length | None = Field(None, description="The older name of the same.")
    logprobs: bool = False
    top_logprobs: fields.Alternatives = 0

    def request(self, state: ServerState) -> GenerationRequest:
        model = state.model
        turns = [message.turn for message in self.messages]
        if all(turn.role != SYSTEM for turn in turns):
            turns = [*(Turn(SYSTEM, sentence) for sentence in state.persona), *turns]
        request = state.layout.request(turns, "messages")
        prompt = len(request.prompt_ids)
        room = max(model.info.context_length - prompt, 1)
        length = model.length(self._asked_length(), min(DEFAULT_LENGTH, room))
        name = "max_tokens" if self.max_tokens else "max_completion_tokens"
        model.check_fits(prompt, length, FieldNames("messages", name))
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", field="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return self.applied(model, replace(request, max_new_tokens=length, logprobs=logprobs))

    def _asked_length(self) -> int | None:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            message = "`max_tokens` and `max_completion_tokens` differ. Send one of them."
            raise ApiError(400, message, field="max_tokens")
        return lengths.pop() if lengths else None


class _ChatCompletion(OpenAIGeneration):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, delta: Delta, output: Output, *, first: bool) -> dict[str, Any]:
        message = {"role": BOT, "content": delta.text} if first else {"content": delta.text}
        logprobs = None
        if output.request.logprobs is not None:
            logprobs = {"content": [self._scored(one) for one in delta.tokens], "refusal": None}
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _scored(self, token: Token) -> dict[str, Any]:
        likeliest = [self._entry(*alternative) for alternative in token.top_logprobs]
        return {**self._entry(token.id, token.logprob), "top_logprobs": likeliest}

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text = self.model.token_text(token_id)
        # Part of a character decodes to U+FFFD, whose bytes are not the token's.
        spelled = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": finite(logprob), "bytes": spelled}


def plan(state: ServerState, call: Call) -> Work:
    body = ChatCompletionRequest.read(call.body)
    return _ChatCompletion(state, call, body, [body.request(state)], strip=state.layout.strips)
