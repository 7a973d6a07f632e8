"""`/chat`: a message, the history and a persona give a response."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sagetext.contract.dialogue.conversation import Conversation, Reply, alternating, with_persona
from sagetext.contract.limits import MAX_PERSONA_SENTENCES
from sagetext.contract.request.forms import CHAT, EFFORT
from sagetext.contract.sse import DONE
from sagetext.engine.requests import Delta
from sagetext.server.dialogue.layouts import labelled
from sagetext.server.dialogue.plan import ReplyPlan, plan_reply
from sagetext.server.dialogue.reply import ReplyShape
from sagetext.server.dialogue.replying import Replying
from sagetext.server.generating.planner import Planner
from sagetext.server.protocols import fields
from sagetext.server.state import Call, ServerState
from sagetext.server.work import Work


def _not_one_string(value: Any) -> Any:
    # Read a character at a time, a string would give a wrong prompt and no error.
    if isinstance(value, str):
        raise ValueError('should be a list of strings, such as ["i like tea ."], not one string')
    return value


_Listed = BeforeValidator(_not_one_string)
_Persona = Annotated[fields.Texts, Field(max_length=MAX_PERSONA_SENTENCES), _Listed]
_Label = Annotated[str, Field(max_length=64, pattern=r"[^\s:]")]


class ChatRequest(fields.Body):
    form = CHAT

    text: str = Field(description="The new message.", examples=["what do you like ?"])
    history: Annotated[fields.Texts, _Listed] = Field(
        [], description="Earlier utterances, oldest first. The last is the model's."
    )
    personality: _Persona | None = Field(None, description="Replaces the `persona` setting.")
    user_label: _Label | None = Field(None, description="Names the user in a transcript.")
    bot_label: _Label | None = Field(None, description="Names the model in a transcript.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    return_token_ids: bool = Field(False, description="Add the prompt's and the reply's tokens.")

    def plan(self, state: ServerState) -> tuple[ReplyPlan, int]:
        """Also gives how many of the history's oldest utterances the prompt leaves out."""
        layout = labelled(state.layout, self.user_label, self.bot_label)
        planner = Planner(layout.model, self.options, layout.defaults)
        persona = state.persona if self.personality is None else tuple(self.personality)
        said = [*self.history[-layout.model.info.context_length :], self.text]
        whole = Conversation(
            with_persona(persona, alternating(said)),
            variables=self.chat_template_kwargs,
            effort=self.options.get(EFFORT.name),
        )
        # The history is trimmed away, so only the message or the persona can be too long.
        longest = "persona" if self.personality is None else "personality"
        if sum(map(len, persona)) < len(self.text):
            longest = "text"
        conversation = layout.trimmed(whole, planner.prompt_room)
        dropped = len(persona) + len(self.history) + 1 - len(conversation.turns)
        return plan_reply(layout, conversation, ReplyShape(), planner, longest), dropped


class _Chat(Replying):
    def __init__(self, state: ServerState, body: ChatRequest) -> None:
        plan, self._dropped_turns = body.plan(state)
        super().__init__(
            state.model,
            [plan.request],
            stream=body.options.get("stream", False),
            strip=plan.strips,
            output_format=plan.output_format,
        )
        (self._output,) = self.outputs
        self._body, self.plan, self._sent = body, plan, Reply()

    def reply(self) -> dict[str, Any]:
        output, parts = self._output, self.parts(self._output)
        history = [*self._body.history, self._body.text, parts.content]
        reply: dict[str, Any] = {"response": parts.content, "history": history}
        if parts.reasoning:
            reply["reasoning"] = parts.reasoning
        if self._dropped_turns:
            reply["dropped_turns"] = self._dropped_turns
        cut_unasked = output.request.open_ended and output.finish_reason == "length"
        if self._body.options.get("details") or self.plan.output_format or cut_unasked:
            reply["finish_reason"] = output.finish_reason
        if self._body.options.get("details"):
            reply["usage"] = self.usage
        if self._body.return_token_ids:
            reply["prompt_token_ids"] = output.request.prompt_ids
            reply["token_type_ids"] = output.request.token_type_ids
            reply["token_ids"] = [token.id for token in output.tokens]
        return reply

    def events(self, delta: Delta) -> Iterable[Any]:
        sent, self._sent = self._sent, self.parts(self._output)
        event = {"text": self._sent.content[len(sent.content) :]}
        if reasoning := self._sent.reasoning[len(sent.reasoning) :]:
            event["reasoning"] = reasoning
        return [event] if any(event.values()) else []

    def closing(self) -> Iterable[Any]:
        return (self.reply(), DONE)


def plan(state: ServerState, call: Call) -> Work:
    return _Chat(state, ChatRequest.read(call.body))
