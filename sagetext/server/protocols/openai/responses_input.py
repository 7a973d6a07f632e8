"""The request of `/v1/responses`, whose `input` is a conversation as a list of items."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sagetext.contract.errors import ApiError
from sagetext.contract.request.field import RequestField
from sagetext.contract.request.form import ANY_VALUE, Form
from sagetext.contract.request.forms import OUTPUT_FORMAT, RESPONSES
from sagetext.contract.request.output_format import ResponseFormat
from sagetext.server import fields
from sagetext.server.dialogue.conversation import ASSISTANT, SYSTEM, TOOL, USER, PastCall, Turn
from sagetext.server.protocols.openai.messages import MAX_MESSAGES, Content, WithTemplate
from sagetext.server.protocols.openai.tools import Arguments

_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("name",),
    "function_call_output": ("output",),
}


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"role": USER, "content": value}]
    if not isinstance(value, list):
        return value
    # Templates drop earlier reasoning, so an item that holds some is read as an empty one.
    reasoning = {"type": "reasoning"}
    return [
        reasoning if isinstance(item, dict) and item.get("type") == "reasoning" else item
        for item in value
    ]


class InputItem(fields.Body):
    # An earlier response's items come back with these.
    form = Form(unsupported=dict.fromkeys(("id", "status", "phase", "parsed_arguments"), ANY_VALUE))

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Arguments = Field({})
    output: Content | None = None


class TextOptions(fields.Body):
    form = Form(
        {"format": RequestField(ResponseFormat(), "Text, or JSON.", name=OUTPUT_FORMAT)},
        unsupported={"verbosity": ("medium",)},
    )


class ResponsesRequest(WithTemplate):
    form = RESPONSES

    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_items, json_schema_input_type=str | list[InputItem]),
    ] = Field(examples=["Hello"])
    instructions: str | None = Field(None, description="The system message.")
    text: TextOptions = Field({}, validate_default=True)
    model: str | None = Field(None, description="One of `/v1/models`. A lone one takes any.")
    user: str | None = None

    def model_post_init(self, context: Any) -> None:
        self.options.update(self.text.options)
        self.options.spellings[OUTPUT_FORMAT] = "text.format"

    def turns(self) -> list[Turn]:
        turns = [Turn(SYSTEM, self.instructions)] if self.instructions else []
        for at, item in enumerate(self.input):
            for name in _REQUIRED.get(item.type, ()):
                if getattr(item, name) is None:
                    field = f"input[{at}].{name}"
                    raise ApiError(400, f"`{field}` is required.", field=field)
            if item.type == "message":
                role = SYSTEM if item.role == "developer" else str(item.role)
                turns.append(Turn(role, item.content or ""))
            elif item.type == "function_call_output":
                turns.append(Turn(TOOL, item.output or "", call_id=item.call_id))
            elif item.type == "function_call":
                turn = turns.pop() if turns and turns[-1].role == ASSISTANT else Turn(ASSISTANT, "")
                call = PastCall(item.call_id, str(item.name), item.arguments)
                turns.append(turn._replace(calls=(*turn.calls, call)))
        if not turns:
            raise ApiError(400, "`input` holds no message. Send one.", field="input")
        return turns
