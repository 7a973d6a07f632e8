"""The Lark grammar of a reply that may reason or call tools before, or in place of, its answer."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sagetext.contract.errors import ApiError
from sagetext.engine.grammar import lark_json
from sagetext.engine.requests import InvalidRequestError
from sagetext.server.dialogue.conversation import Tool
from sagetext.server.dialogue.reply import END_THINK, PYTHON_TAG, THINK, ReplyShape, Thinking

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TERMINALS = (
    "TEXT: /(?s:.*)/",
    # Bounded, since a model can otherwise write white space until its tokens run out.
    r"GAP: /[ \n]{1,4}/",
    # Text that no parser would take for Llama 3's bare call.
    r"PROSE: TEXT & ~/[ \t\r\n]*(\{|<\|python_tag\|>)(?s:.*)/",
)


def reply_grammar(
    shape: ReplyShape, schema: Mapping[str, Any] | None, tokenizer: "Tokenizer"
) -> str:
    """With a `schema`, the answer is JSON that fits it, and otherwise any text."""
    writer = _Writer(tokenizer)
    bodies = []
    if not shape.must_call:
        free_text = "TEXT" if shape.syntax.opening else "PROSE"
        bodies.append(f"answer: {lark_json(schema) if schema is not None else free_text}")
    choices = ["answer"] if bodies else []
    if shape.tools:
        choices.append("calls")
        bodies += writer.calls(shape, after_text=schema is None and not shape.must_call)
    body = " | ".join(choices)
    thought = f"{writer.text_through(END_THINK, 'thought')} GAP?"
    opening = {
        Thinking.NEVER: "",
        Thinking.MAYBE: f"({writer.tag(THINK)} {thought})?",
        Thinking.OPEN: thought,
    }[shape.thinking]
    return "\n".join([f"start: {opening} ({body})", *bodies, *writer.rules, *_TERMINALS])


class _Writer:
    """A tag may be one token of its own, and a model may also spell it out in ordinary ones."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.rules: list[str] = []
        self._tokenizer = tokenizer

    def tag(self, text: str) -> str:
        token = self._tokenizer.token_to_id(text)
        return json.dumps(text) if token is None else f"({json.dumps(text)} | <[{token}]>)"

    def text_through(self, tag: str, rule: str) -> str:
        """Any text, up to and with the first `tag`."""
        self.rules.append(f"{rule}[lazy]: TEXT {json.dumps(tag)}")
        token = self._tokenizer.token_to_id(tag)
        return rule if token is None else f"({rule} | TEXT? <[{token}]>)"

    def calls(self, shape: ReplyShape, *, after_text: bool) -> list[str]:
        syntax = shape.syntax
        each = []
        for at, tool in enumerate(shape.tools):
            head = json.dumps(f'{{"name": "{tool.name}", "{syntax.arguments_key}": ')
            each.append(f'{head} arguments_{at} "}}"')
            self.rules.append(f"arguments_{at}: {_arguments(tool)}")
        call = f"call: {' | '.join(each)}"
        if not syntax.opening:
            return [f"calls: {self.tag(PYTHON_TAG)}? call", call]
        opening = self.tag(syntax.opening)
        first = self.text_through(syntax.opening, "preamble") if after_text else opening
        more = f"(GAP? {opening} closed_call)* GAP?" if shape.several_calls else ""
        return [
            f"calls: {first} closed_call {more}",
            f'closed_call: "\\n"? call "\\n"? {self.tag(syntax.closing)}',
            call,
        ]


def _arguments(tool: Tool) -> str:
    schema = {"type": "object", **tool.parameters}
    # A function fails on an argument that it lacks, so none is made up unless the schema says so.
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}:
        declared = set(schema.get("properties") or ())
        if declared.issuperset(schema.get("required") or ()):
            schema.setdefault("additionalProperties", False)
    try:
        return lark_json(schema)
    except InvalidRequestError as error:
        raise ApiError(400, f"The tool {tool.name!r}: {error}", field="tools") from None
