"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from sagetext.contract.errors import ApiError
from sagetext.engine.requests import Delta, GenerationRequest, Token
from sagetext.server import fields
from sagetext.server.protocols.openai.common import OpenAIGeneration, OpenAIRequest, finite
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import FieldNames, TextModel, check_sequences
from sagetext.server.work import Output, Work

DEFAULT_LENGTH = 16

_Prompt = str | list[int]


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(one) is int for one in value)


def _prompts(value: Any) -> Any:
    if value is None or isinstance(value, str) or _is_ids(value):
        return [value or ""]
    if isinstance(value, list) and value and all(isinstance(p, str) or _is_ids(p) for p in value):
        return value
    raise ValueError("should be a text, a list of token ids, or a list of either")


class CompletionRequest(OpenAIRequest):
    unsupported: ClassVar = {"suffix": ("",)}

    prompt: Annotated[
        list[_Prompt], BeforeValidator(_prompts, json_schema_input_type=_Prompt | list[_Prompt])
    ] = Field(examples=["Machine learning is"])
    max_tokens: fields.Count | None = Field(None, description="16 by default.")
    echo: bool = False
    logprobs: fields.Alternatives | None = None
    best_of: fields.Sequences | None = Field(None, description="Must be 1, or equal to `n`.")

    def request(self, model: TextModel, prompt: _Prompt) -> GenerationRequest:
        if isinstance(prompt, str):
            ids = model.prompt_ids(prompt, "prompt")
        else:
            ids = tuple(prompt)
            model.check_ids(ids, "prompt")
        length = model.length(self.max_tokens, DEFAULT_LENGTH)
        model.check_fits(len(ids), length, FieldNames("prompt", "max_tokens"))
        scores_prompt = self.echo and self.logprobs is not None
        request = GenerationRequest(
            ids, length, logprobs=self.logprobs, prompt_logprobs=scores_prompt
        )
        return self.applied(model, request)


class _Completion(OpenAIGeneration):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, state: ServerState, call: Call, body: CompletionRequest) -> None:
        check_sequences(len(body.prompt), body.n, "prompt")
        if body.best_of not in (None, 1, body.n):
            message = (
                "`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick one."
            )
            raise ApiError(400, message, field="best_of")
        model = state.model
        super().__init__(state, call, body, [body.request(model, one) for one in body.prompt])
        texts = [p if isinstance(p, str) else model.decode(tuple(p)) for p in body.prompt]
        self._prompts = [text for text in texts for _ in range(body.n)]
        self._offsets = [0 if body.echo else len(text) for text in self._prompts]
        self._body = body

    def content(self, delta: Delta, output: Output, *, first: bool) -> dict[str, Any]:
        echoes = self._body.echo and first
        text = self._prompts[delta.index] + delta.text if echoes else delta.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = (*delta.prompt_tokens, *delta.tokens) if echoes else delta.tokens
        return {"text": text, "logprobs": self._logprobs(delta.index, tokens)}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        texts = [self.model.token_text(token.id) for token in tokens]
        offsets = []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [self._likeliest(token) for token in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float | None] | None:
        """The chosen token is always among them. A prompt's first token has none."""
        if token.logprob is None:
            return None
        likeliest: dict[str, float | None] = {}
        for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            likeliest.setdefault(self.model.token_text(token_id), finite(logprob))
        return likeliest


def plan(state: ServerState, call: Call) -> Work:
    return _Completion(state, call, CompletionRequest.read(call.body))
