"""OpenAI's `tools` and `tool_choice`, as both chat completions and responses take them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sagetext.contract.dialogue.conversation import Tool
from sagetext.contract.dialogue.openai import (
    TOOL_NAME,
    ToolUse,
    flattened,
    known_choice,
    object_schema,
    parsed_arguments,
)
from sagetext.contract.limits import MAX_TOOLS
from sagetext.contract.request.form import ANY_VALUE, Form
from sagetext.server.dialogue.reply import ReplyShape
from sagetext.server.protocols import fields

Arguments = Annotated[dict[str, Any], BeforeValidator(parsed_arguments, json_schema_input_type=str)]
Flattened = BeforeValidator(flattened, json_schema_input_type=dict[str, Any])
_Parameters = Annotated[dict[str, Any], AfterValidator(object_schema)]
_Choice = Literal["none", "auto", "required"] | dict[str, Any]


class Function(fields.Body):
    form = Form(unsupported={"type": ANY_VALUE, "defer_loading": (False,)})

    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    parameters: _Parameters = Field({"type": "object", "properties": {}})
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")


class WithTools(fields.Body):
    tools: list[Annotated[Function, Flattened]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[_Choice, BeforeValidator(known_choice)] = "auto"
    parallel_tool_calls: bool = True

    @property
    def tool_use(self) -> ToolUse:
        tools = [Tool(one.name, one.description, one.parameters, one.strict) for one in self.tools]
        return ToolUse.of(tools, self.tool_choice, several=self.parallel_tool_calls)

    @property
    def shape(self) -> ReplyShape:
        use = self.tool_use
        return ReplyShape(tools=use.allowed, must_call=use.must_call, several_calls=use.several)
