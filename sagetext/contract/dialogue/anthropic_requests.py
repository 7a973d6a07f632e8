"""A request in Anthropic's Messages form, as the chat completion that means the same."""

import json
from collections.abc import Iterator
from typing import Any

from sagetext.contract.dialogue.openai import renamed
from sagetext.contract.request.values import is_set

Json = dict[str, Any]

_NAMES = {
    "stop_sequences": "stop",
    **dict.fromkeys(("anthropic_version", "anthropic_beta", "cache_control", "inference_geo")),
    "speed": None,
}
# Some clients begin with a system block that differs each time, which would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
# The smallest `budget_tokens` for each effort above the lowest.
_EFFORTS = {"high": 16_384, "medium": 4096}


def chat_request(params: Json) -> Json:
    """A field that has no translation is passed on. Raises ValueError for what cannot be asked."""
    body = renamed(params, _NAMES)
    messages = [
        one for turn in body["messages"] for one in _messages(turn["role"], turn["content"])
    ]
    if not messages:
        raise ValueError("`messages` holds no text. Send some.")
    if system := _system_text(body.pop("system", "")):
        messages.insert(0, {"role": "system", "content": system})
    body["messages"] = messages
    if messages[-1]["role"] == "assistant":
        body["continue_final_message"] = True
    if user := body.pop("metadata", {}).get("user_id"):
        body["user"] = user
    if "tools" in body:
        body["tools"] = list(map(_tool, body["tools"]))
    if choice := body.pop("tool_choice", None):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        body["tool_choice"] = {"any": "required", "tool": named}.get(choice["type"], choice["type"])
        if is_set(choice, "disable_parallel_tool_use"):
            body["parallel_tool_calls"] = False
    body |= renamed(body.pop("output_config", {}), {"effort": "reasoning_effort"})
    if output_format := body.pop("format", None) or body.pop("output_format", None):
        body["guided_json"] = output_format["schema"]
    if thinking := body.pop("thinking", None):
        body["reasoning_effort"] = _effort(thinking, body.get("reasoning_effort"))
    return body


def _system_text(system: Any) -> str:
    if isinstance(system, str):
        return system
    return _text([one for one in system if not one.get("text", "").startswith(_BILLING_BLOCK)])


def _effort(thinking: Json, stated: str | None) -> str:
    if thinking["type"] == "disabled":
        return "none"
    budget = float(thinking.get("budget_tokens") or _EFFORTS["medium"])
    return stated or next((effort for effort, least in _EFFORTS.items() if budget >= least), "low")


def _messages(role: str, content: Any) -> Iterator[Json]:
    """A tool's result is a block in the user's turn here, and a message of its own for OpenAI."""
    texts, message = [], dict[str, Any]()
    for block in _blocks(content):
        if block["type"] == "tool_result":
            # No chat template has a flag for a call that failed.
            label = "Error: " if is_set(block, "is_error") else ""
            result = label + _text(block.get("content") or "")
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
        elif block["type"] == "tool_use":
            if role != "assistant":
                raise ValueError("A `tool_use` block belongs in a message of the assistant's.")
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call = {"id": block["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block["thinking"]
        elif block["type"] != "redacted_thinking":
            texts.append(block)
    if texts or message:
        yield {"role": role, "content": _text(texts), **message}


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _text(content: Any) -> str:
    blocks = _blocks(content)
    for block in blocks:
        if block["type"] != "text":
            raise ValueError(f"The model reads only text. Take out the {block['type']!r:.50} part.")
    return "".join(block["text"] for block in blocks)


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise ValueError("There are no built-in tools. Give each tool a schema, or take it out.")
    unused = dict.fromkeys(("type", "cache_control", "eager_input_streaming"))
    return {"type": "function", "function": renamed(tool, {"input_schema": "parameters", **unused})}
