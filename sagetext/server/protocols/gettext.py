"""`/gettext`: the contract of the AWS Marketplace GPT-2 package."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from sagetext.contract.backends import TEST_OUTPUT
from sagetext.engine.requests import Delta, GenerationRequest, Sampling
from sagetext.server import fields
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import FieldNames, TextModel
from sagetext.server.work import Answer, Generation, Work

DEFAULT_LENGTH = 50


class GetTextParameters(fields.Body):
    length: fields.Length | None = Field(None, description="New tokens at most; 50 by default.")
    num_return_sequences: fields.Sequences = Field(1, description="Continuations of the prompt.")
    temperature: fields.Temperature = Field(1.0, description="0 is greedy.")
    k: fields.Count = Field(50, description="Top-k. 1 is greedy, and 0 turns it off.")
    p: fields.Probability = Field(1.0, description="Top-p.")
    repetition_penalty: fields.RepetitionPenalty = Field(1.0, description="Covers the prompt too.")
    stop_token: fields.StopStrings = Field([], description="Ends the text, and is left out of it.")
    seed: fields.Seed | None = Field(None, description="Makes the output repeatable.")
    ignore_eos: bool = Field(False, description="Go on past end-of-text.")
    truncate: bool = Field(False, description="Drop the start of a prompt that does not fit.")

    def request(self, model: TextModel, prompt: str, field: str) -> GenerationRequest:
        length = model.length(self.length, DEFAULT_LENGTH)
        ids = model.prompt_ids(
            prompt, field, keep_last=model.prompt_room(length) if self.truncate else None
        )
        model.check_fits(len(ids), length, FieldNames(field, "length"))
        sampling = Sampling(
            self.temperature, self.k, self.p, self.repetition_penalty, seed=self.seed
        )
        return GenerationRequest(
            ids,
            length,
            model.settle(sampling),
            sequences=self.num_return_sequences,
            stop_strings=tuple(self.stop_token),
            ignore_eos=self.ignore_eos,
        )


class GetTextRequest(GetTextParameters):
    input: str = Field(description="The prompt.", examples=["Machine learning is"])
    test: bool = Field(False, description="Skip the model, and give a fixed reply.")
    stream: bool = Field(False, description="Send the text as server-sent events.")


class _GetText(Generation):
    def __init__(self, model: TextModel, body: GetTextRequest) -> None:
        super().__init__(model, [body.request(model, body.input, "input")], stream=body.stream)
        self._input = body.input

    def reply(self) -> dict[str, Any]:
        return {"input": self._input, "output": [one.text for one in self.outputs], "test": False}

    def events(self, delta: Delta) -> Iterable[Any]:
        if delta.text or delta.finish_reason:
            yield _piece(delta, len(self.outputs[delta.index].tokens))


def _piece(delta: Delta, tokens: int) -> dict[str, Any]:
    ending = {"finish_reason": delta.finish_reason} if delta.finish_reason else {}
    return {"index": delta.index, "text": delta.text, "generated_tokens": tokens, **ending}


def plan(state: ServerState, call: Call) -> Work:
    body = GetTextRequest.read(call.body)
    if not body.test:
        return _GetText(state.model, body)
    indexes = range(body.num_return_sequences)
    pieces = [_piece(Delta(index, TEST_OUTPUT, (), "end_of_text"), 0) for index in indexes]
    reply = {"input": body.input, "output": [TEST_OUTPUT for _ in indexes], "test": True}
    return Answer(reply, pieces if body.stream else None)
