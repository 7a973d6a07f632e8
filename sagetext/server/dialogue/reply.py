"""Splits a model's text into its reasoning, its answer and its tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sagetext.server.dialogue.conversation import Tool
from sagetext.server.dialogue.tool_prompt import TAGGED, CallSyntax

THINK, END_THINK = "<think>", "</think>"
# Llama 3 may put this special token before a call.
PYTHON_TAG = "<|python_tag|>"
# The grammar and this parser must agree on what white space is.
SPACE = " \t\r\n"
_CALL_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+": ')


class Thinking(Enum):
    NEVER = auto()
    # The reply may begin with a reasoning block.
    MAYBE = auto()
    # The prompt has opened one.
    OPEN = auto()


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold besides its answer."""

    thinking: Thinking = Thinking.NEVER
    # The tools that it may call.
    tools: Sequence[Tool] = ()
    must_call: bool = False
    several_calls: bool = False
    syntax: CallSyntax = TAGGED


class Call(NamedTuple):
    name: str
    # JSON, which is cut short unless the call is whole.
    arguments: str
    whole: bool


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


def split_reply(text: str, shape: ReplyShape, *, finished: bool) -> Reply:
    """Until the text is finished, it holds back whatever may yet become a tag.

    So as the text grows, each part only grows too, and a stream can send the difference.
    """
    reasoning, start = "", text.lstrip(SPACE)
    if shape.thinking is Thinking.MAYBE and THINK.startswith(start) and not finished:
        return Reply()
    if shape.thinking is Thinking.OPEN or (
        shape.thinking is Thinking.MAYBE and start.startswith(THINK)
    ):
        reasoning, closed, text = start.removeprefix(THINK).partition(END_THINK)
        if not closed:
            held = shape.thinking is Thinking.OPEN and THINK.startswith(start) and not finished
            return Reply("" if held else _before(END_THINK, reasoning, finished).strip(SPACE))
        reasoning, text = reasoning.strip(SPACE), text.lstrip(SPACE)
    if not shape.tools:
        return Reply(reasoning, text)
    if tag := shape.syntax.opening:
        content, opened, calls = text.partition(tag)
        content = content if opened else _before(tag, content, finished)
        return Reply(reasoning, content.rstrip(SPACE), _calls(calls))
    start = text.lstrip(SPACE)
    if start.startswith(("{", PYTHON_TAG)):
        return Reply(reasoning, "", _calls(start))
    return Reply(reasoning, "" if PYTHON_TAG.startswith(start) and not finished else text)


def _before(tag: str, text: str, finished: bool) -> str:
    """`text`, without an ending that could be the start of `tag`."""
    sizes = () if finished else range(len(tag) - 1, 0, -1)
    return next((text[:-size] for size in sizes if text.endswith(tag[:size])), text)


def _calls(text: str) -> tuple[Call, ...]:
    """The grammar has fixed how each call is spelled, up to its arguments."""
    calls, at = list[Call](), 0
    while head := _CALL_HEAD.search(text, at):
        arguments = text[head.end() :].lstrip(SPACE)
        try:
            _, size = json.JSONDecoder().raw_decode(arguments)
        except (ValueError, RecursionError):
            return (*calls, Call(head[1], arguments, whole=False))
        calls.append(Call(head[1], arguments[:size], whole=True))
        at = len(text) - len(arguments) + size
    return tuple(calls)
