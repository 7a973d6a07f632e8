"""Writes tools, calls and results into plain turns, for a model whose template lacks them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sagetext.server.dialogue.conversation import SYSTEM, TOOL, USER, Conversation, Turn

# docs/structured.md shows it.
_DECLARATION = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class CallSyntax:
    """How a model writes a call."""

    arguments_key: str
    # The tags around each call. With none, a reply is either text or one bare JSON object.
    opening: str = ""
    closing: str = ""


# Qwen's and SmolLM3's, which the plain prompt teaches too.
TAGGED = CallSyntax("arguments", "<tool_call>", "</tool_call>")
LLAMA_3 = CallSyntax("parameters")


@dataclass(frozen=True)
class ToolSupport:
    """What a model's own template shows of each part of tool use."""

    syntax: CallSyntax = TAGGED
    declarations: bool = False
    calls: bool = False
    results: bool = False


def in_plain_turns(conversation: Conversation, support: ToolSupport) -> Conversation:
    """The conversation, with whatever the template would drop written into the turns' text."""
    turns: list[Turn] = []
    previous_role = None
    for turn in conversation.turns:
        if turn.role == TOOL and not support.results:
            result = f"<tool_response>\n{turn.text}\n</tool_response>"
            # Many templates insist that the user and the assistant take turns.
            earlier: list[str] = [turns.pop().text] if previous_role == TOOL else []
            turns.append(Turn(USER, "\n".join([*earlier, result])))
        elif turn.calls and not support.calls:
            calls = [_tagged(call.name, call.arguments) for call in turn.calls]
            turns.append(turn._replace(text="\n".join([turn.text, *calls]).lstrip(), calls=()))
        elif turn.calls and support.syntax is LLAMA_3:
            # Its template takes one call in a turn.
            turns += [turn._replace(calls=(call,)) for call in turn.calls]
        else:
            turns.append(turn)
        previous_role = turn.role
    if not conversation.tools or support.declarations:
        return replace(conversation, turns=turns)
    listed = (_json(tool.declaration["function"]) for tool in conversation.tools)
    declaration = _DECLARATION.format(tools="\n".join(listed))
    if turns[0].role == SYSTEM:
        declaration = f"{turns.pop(0).text}\n\n{declaration}"
    return replace(conversation, turns=[Turn(SYSTEM, declaration), *turns], tools=())


def _tagged(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{TAGGED.opening}\n{_json({'name': name, 'arguments': arguments})}\n{TAGGED.closing}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
