"""`/generate`: Hugging Face's `{"inputs", "parameters"}`, as its TGI server answers it."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import Field

from sagetext.engine.requests import Delta, GenerationRequest, Sampling, Token
from sagetext.server import fields
from sagetext.server.protocols.openai.common import finite
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import FieldNames, TextModel
from sagetext.server.work import Generation, Work

DEFAULT_LENGTH = 100
_FINISH_REASONS = {"length": "length", "stop": "stop_sequence", "end_of_text": "eos_token"}


class GenerateParameters(fields.Body):
    unsupported: ClassVar = {
        "adapter_id": (),
        "best_of": (1,),
        "grammar": (),
        "num_beams": (1,),
        "num_return_sequences": (1,),
        "typical_p": (1,),
        "watermark": (False,),
    }

    max_new_tokens: fields.Length | None = Field(None, description="100 by default.")
    do_sample: bool | None = Field(None, description="Left out, it follows the next three.")
    temperature: fields.Temperature | None = None
    top_k: fields.Count | None = None
    top_p: fields.Probability | None = None
    repetition_penalty: fields.RepetitionPenalty = 1.0
    frequency_penalty: fields.Penalty = 0.0
    seed: fields.Seed | None = None
    stop: fields.StopStrings = Field([])
    truncate: fields.Length | None = Field(None, description="Keep the prompt's last tokens.")
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: fields.Alternatives = 0

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details or self.top_n_tokens > 0

    def request(self, model: TextModel, prompt: str) -> GenerationRequest:
        ids = model.prompt_ids(prompt, "inputs", keep_last=self.truncate)
        room = max(model.info.context_length - len(ids), 1)
        length = model.length(self.max_new_tokens, min(DEFAULT_LENGTH, room))
        model.check_fits(len(ids), length, FieldNames("inputs", "max_new_tokens"))
        return GenerationRequest(
            ids,
            length,
            model.settle(self._sampling()),
            stop_strings=tuple(self.stop),
            logprobs=self.top_n_tokens if self.detailed else None,
            prompt_logprobs=self.decoder_input_details,
        )

    def _sampling(self) -> Sampling:
        shaped = any(value is not None for value in (self.temperature, self.top_k, self.top_p))
        samples = shaped if self.do_sample is None else self.do_sample
        temperature = 1.0 if self.temperature is None else self.temperature
        return Sampling(
            temperature=temperature if samples else 0.0,
            top_k=self.top_k or 0,
            top_p=1.0 if self.top_p is None else self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
        )


class GenerateRequest(fields.Body):
    inputs: str = Field(examples=["Machine learning is"])
    parameters: GenerateParameters = Field({}, validate_default=True)
    stream: bool = False


class _Generate(Generation):
    def __init__(self, model: TextModel, body: GenerateRequest, *, listed: bool) -> None:
        super().__init__(model, [body.parameters.request(model, body.inputs)], stream=body.stream)
        (self._output,) = self.outputs
        self._parameters = body.parameters
        self._prefix = body.inputs if body.parameters.return_full_text else ""
        self._listed = listed
        self._sent = 0

    def reply(self) -> Any:
        output = self._output
        reply: dict[str, Any] = {"generated_text": self._prefix + output.text}
        if self._parameters.detailed:
            reply["details"] = self._summary() | {
                "prefill": [self._token(one.id, one.logprob) for one in output.prompt_tokens],
                "tokens": [self._token(one.id, one.logprob) for one in output.tokens],
            }
        if self._parameters.top_n_tokens:
            reply["details"]["top_tokens"] = [self._likeliest(one) for one in output.tokens]
        return [reply] if self._listed else reply

    def events(self, delta: Delta) -> Iterable[Any]:
        """One for each token, with texts that join up to the whole."""
        tokens = delta.tokens
        if not tokens and (delta.text or delta.finish_reason):
            tokens = (Token(min(self.model.info.eos_ids, default=0)),)
        events = [self._event(token) for token in tokens]
        rest = delta.text
        for event in events:
            token = event["token"]
            # Text that was held back, or is not a token's own, goes with the last token.
            if event is events[-1]:
                token["text"] = rest
            elif not rest.startswith(token["text"]):
                token["text"] = ""
            rest = rest.removeprefix(token["text"])
            # Clients leave a special token's text out.
            token["special"] &= not token["text"]
        if delta.finish_reason:
            events[-1]["generated_text"] = self._prefix + self._output.text
            events[-1]["details"] = self._summary() | {"input_length": self.prompt_tokens}
        return events

    def closing(self) -> Iterable[Any]:
        return ()

    def _event(self, token: Token) -> dict[str, Any]:
        self._sent += 1
        likeliest = {"top_tokens": self._likeliest(token)} if token.top_logprobs else {}
        return {
            "index": self._sent,
            "token": self._token(token.id, token.logprob),
            **likeliest,
            "generated_text": None,
            "details": None,
        }

    def _summary(self) -> dict[str, Any]:
        return {
            "finish_reason": _FINISH_REASONS[self._output.finish_reason or "length"],
            "generated_tokens": self.generated_tokens,
            "seed": self._output.request.sampling.seed,
        }

    def _likeliest(self, token: Token) -> list[dict[str, Any]]:
        return [self._token(*alternative) for alternative in token.top_logprobs]

    def _token(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "id": token_id,
            "text": self.model.token_text(token_id),
            "logprob": finite(logprob),
            "special": token_id in self.model.info.eos_ids,
        }


def plan(state: ServerState, call: Call) -> Work:
    # On a bare endpoint, Hugging Face's containers answer with a list of one.
    return _Generate(state.model, GenerateRequest.read(call.body), listed=call.recognised)
