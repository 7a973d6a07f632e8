"""`/chat`: a message, the history and a persona give a response."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sagetext.contract.sse import DONE
from sagetext.engine.requests import Delta, GenerationRequest
from sagetext.server import fields
from sagetext.server.dialogue import BOT, SYSTEM, USER, Layout, Turn, labelled, with_length
from sagetext.server.state import Call, ServerState
from sagetext.server.text_model import FieldNames
from sagetext.server.work import Generation, Work

MAX_PERSONA_SENTENCES = 256


def _not_one_string(value: Any) -> Any:
    # Read a character at a time, a string would give a wrong prompt and no error.
    if isinstance(value, str):
        raise ValueError('should be a list of strings, such as ["i like tea ."], not one string')
    return value


_Listed = BeforeValidator(_not_one_string)
_Persona = Annotated[fields.Texts, Field(max_length=MAX_PERSONA_SENTENCES), _Listed]
_Label = Annotated[str, Field(max_length=64, pattern=r"[^\s:]")]


class ChatRequest(fields.Body):
    text: str = Field(description="The new message.", examples=["what do you like ?"])
    history: Annotated[fields.Texts, _Listed] = Field(
        [], description="Earlier utterances, oldest first. The last is the model's."
    )
    personality: _Persona | None = Field(None, description="Replaces the `persona` setting.")
    user_label: _Label | None = Field(None, description="Names the user in a transcript.")
    bot_label: _Label | None = Field(None, description="Names the model in a transcript.")
    length: fields.Length | None = None
    temperature: fields.Temperature | None = None
    k: fields.Count | None = None
    p: fields.Probability | None = None
    repetition_penalty: fields.RepetitionPenalty | None = None
    seed: fields.Seed | None = None
    stream: bool = False
    return_token_ids: bool = Field(False, description="Add the prompt's and the reply's tokens.")

    def request(self, layout: Layout, default_persona: tuple[str, ...]) -> GenerationRequest:
        model = layout.model
        length = model.length(self.length, min(layout.length, model.info.context_length // 2))
        persona = default_persona if self.personality is None else self.personality
        said = [*self.history[-model.info.context_length :], self.text]
        request = layout.trimmed_request(
            [Turn(SYSTEM, sentence) for sentence in persona],
            [Turn(USER if (len(said) - at) % 2 else BOT, text) for at, text in enumerate(said)],
            model.prompt_room(length),
            "text",
        )
        model.check_fits(len(request.prompt_ids), length, FieldNames("text", "length"))
        asked: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.k,
            "top_p": self.p,
            "repetition_penalty": self.repetition_penalty,
            "seed": self.seed,
        }
        sampling = replace(layout.sampling, **{k: v for k, v in asked.items() if v is not None})
        return replace(with_length(request, length), sampling=model.settle(sampling))


class _Chat(Generation):
    def __init__(self, state: ServerState, body: ChatRequest) -> None:
        layout = labelled(state.layout, body.user_label, body.bot_label)
        request = body.request(layout, state.persona)
        super().__init__(layout.model, [request], stream=body.stream, strip=layout.strips)
        self._body = body

    def reply(self) -> dict[str, Any]:
        (output,) = self.outputs
        history = [*self._body.history, self._body.text, output.text]
        reply: dict[str, Any] = {"response": output.text, "history": history}
        if self._body.return_token_ids:
            reply["prompt_token_ids"] = output.request.prompt_ids
            reply["token_type_ids"] = output.request.token_type_ids
            reply["token_ids"] = [token.id for token in output.tokens]
        return reply

    def events(self, delta: Delta) -> Iterable[Any]:
        return [{"text": delta.text}] if delta.text else []

    def closing(self) -> Iterable[Any]:
        return (self.reply(), DONE)


def plan(state: ServerState, call: Call) -> Work:
    return _Chat(state, ChatRequest.read(call.body))
