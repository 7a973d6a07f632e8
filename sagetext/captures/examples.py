"""A captured request as examples in TRL's two forms: `messages`, or `prompt` and `completion`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sagetext.contract.dialogue.conversation import alternating
from sagetext.contract.request.values import is_set
from sagetext.proxy.tensors import flat

_Json = dict[str, Any]


class NoExampleError(ValueError):
    """Its message can follow "Left out 3 requests:"."""


class _Asked(NamedTuple):
    """One prompt, with each reply to it. Both are texts, or both are made of messages."""

    prompt: str | list[_Json]
    replies: list[Any]
    tools: Any = None


def examples_of(record: _Json, correction: str | None) -> list[_Json]:
    """One for each reply. A correction takes the place of them all."""
    try:
        asked = _READERS[record["route"]](record["request"], record["reply"])
        if correction is not None and len(asked) > 1:
            raise NoExampleError("one correction cannot stand for the replies to several prompts")
        return [example for one in asked for example in _examples(one, correction)]
    except NoExampleError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        raise NoExampleError("they hold no prompt and reply as text") from None


def _examples(asked: _Asked, correction: str | None) -> Iterator[_Json]:
    if isinstance(asked.prompt, str):
        for text in asked.replies if correction is None else [correction]:
            yield {"prompt": asked.prompt, "completion": _text(text)}
        return
    tools = {"tools": list(map(_tool, asked.tools))} if asked.tools else {}
    for reply in asked.replies if correction is None else [_said("assistant", correction)]:
        yield {"messages": [*asked.prompt, reply], **tools}


def _text(value: Any) -> str:
    """Of a text, or of OpenAI's list of text parts."""
    if isinstance(value, str):
        return value
    return "".join(part["refusal"] if "refusal" in part else part["text"] for part in value)


def _said(role: str, content: Any) -> _Json:
    return {"role": "system" if role == "developer" else role, "content": _text(content or "")}


def _message(given: _Json) -> _Json:
    """With only what a chat template reads."""
    message = _said(given["role"], given.get("content") or given.get("refusal"))
    message |= {name: given[name] for name in ("name", "tool_call_id") if given.get(name)}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = reasoning
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(one.get("id"), one.get("function", one)) for one in calls]
    return message


def _call(call_id: str | None, function: _Json) -> _Json:
    """A template wants the arguments as an object, and would quote OpenAI's string again."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            raise NoExampleError("a call of a tool in them was cut short") from None
    called = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call_id, **called} if call_id else called


def _tool(tool: _Json) -> _Json:
    """The Responses API has a function's members beside `type`, and templates want them nested."""
    function = tool.get("function") or {name: one for name, one in tool.items() if name != "type"}
    return {"type": "function", "function": function}


def _conversation(request: _Json, messages: list[_Json], replies: list[_Json]) -> list[_Asked]:
    if is_set(request, "continue_final_message"):
        *messages, begun = messages
        replies = [reply | {"content": begun["content"] + reply["content"]} for reply in replies]
    return [_Asked(messages, replies, request.get("tools"))]


def _shared_out(prompts: list[Any], texts: list[Any]) -> list[_Asked]:
    """The replies to each prompt are together, and there are as many for each."""
    each, rest = divmod(len(texts), len(prompts))
    if rest or not all(isinstance(text, str) for text in (*prompts, *texts)):
        raise TypeError
    return [_Asked(prompt, texts[at * each :][:each]) for at, prompt in enumerate(prompts)]


def _without_prompt(asked: _Asked) -> _Asked:
    return asked._replace(replies=[text.removeprefix(asked.prompt) for text in asked.replies])


def _gettext(request: _Json, reply: _Json) -> list[_Asked]:
    return _shared_out([request["input"]], reply["output"])


def _completions(request: _Json, reply: _Json) -> list[_Asked]:
    prompt = request.get("prompt") or ""
    prompts = prompt if isinstance(prompt, list) else [prompt]
    asked = _shared_out(prompts, [choice["text"] for choice in reply["choices"]])
    return list(map(_without_prompt, asked)) if is_set(request, "echo") else asked


def _generate(request: _Json, reply: _Json) -> list[_Asked]:
    (asked,) = _shared_out([request["inputs"]], [reply["generated_text"]])
    echoes = is_set(request.get("parameters") or {}, "return_full_text")
    return [_without_prompt(asked) if echoes else asked]


def _infer(request: _Json, reply: _Json) -> list[_Asked]:
    (texts,) = request["inputs"]
    outputs = [one for one in reply["outputs"] if one["datatype"] == "BYTES"]
    return _shared_out(flat(texts["data"]), flat(outputs[0]["data"]))


def _predict(request: _Json, reply: _Json) -> list[_Asked]:
    """A classifier's completion is its label. A handler's other values are written as JSON."""
    given, output = request["input"], reply["output"]
    with suppress(TypeError, LookupError, ArithmeticError):
        listed = isinstance(given, list)
        results = output if listed else [output]
        if all(set(result) == {"label", "score"} for result in results):
            return _shared_out(given if listed else [given], [one["label"] for one in results])
    prompt, completion = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for value in (given, output)
    )
    return [_Asked(prompt, [completion])]


def _chat(request: _Json, reply: _Json) -> list[_Asked]:
    turns = alternating([*(request.get("history") or ()), request["text"]])
    persona = " ".join(request.get("personality") or ())
    messages = [_said("system", persona)] if persona else []
    messages += [_said(turn.role, turn.text) for turn in turns]
    answer = {
        "role": "assistant",
        "content": reply["response"],
        "reasoning": reply.get("reasoning"),
    }
    return [_Asked(messages, [_message(answer)])]


def _chat_completions(request: _Json, reply: _Json) -> list[_Asked]:
    replies = [_message(choice["message"]) for choice in reply["choices"]]
    return _conversation(request, list(map(_message, request["messages"])), replies)


def _responses(request: _Json, reply: _Json) -> list[_Asked]:
    given, instructions = request["input"], request.get("instructions")
    messages = [_said("system", instructions)] if instructions else []
    messages += [_said("user", given)] if isinstance(given, str) else _from_items(given)
    return _conversation(request, messages, _from_items(reply["output"])[-1:])


def _from_items(items: list[_Json]) -> list[_Json]:
    """One message of the assistant's is several items: its reasoning, its text, then its calls."""
    messages: list[_Json] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            messages.append(_said("tool", item["output"]) | {"tool_call_id": item.get("call_id")})
            continue
        if kind == "message" and item["role"] != "assistant":
            messages.append(_said(item["role"], item["content"]))
            continue
        is_open = messages and messages[-1]["role"] == "assistant"
        if not (is_open and (kind == "function_call" or not messages[-1]["content"])):
            messages.append(_said("assistant", ""))
        if kind == "function_call":
            messages[-1].setdefault("tool_calls", []).append(_call(item.get("call_id"), item))
        elif kind == "message":
            messages[-1]["content"] = _text(item["content"])
        elif reasoning := _text(item.get("content") or item.get("summary") or ""):
            messages[-1]["reasoning_content"] = reasoning
    return messages


_READERS: dict[str, Callable[[_Json, Any], list[_Asked]]] = {
    "gettext": _gettext,
    "completions": _completions,
    "generate": _generate,
    "generate_stream": _generate,
    "kserve_infer": _infer,
    "predict": _predict,
    "chat": _chat,
    "chat_completions": _chat_completions,
    "responses": _responses,
}
