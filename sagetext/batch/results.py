"""Turns a reply into a row of the output. Nothing in a row depends on where it was answered."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sagetext.batch.requests import CHAT, CHAT_COMPLETIONS, PREDICT
from sagetext.batch.task import Reply, Task
from sagetext.client.transport import error_in
from sagetext.contract.errors import SagetextError

_CUT_SHORT = "The text ended before its JSON was complete. Raise --length, or leave out --stop."


class Result(NamedTuple):
    row: dict[str, Any]
    error: str | None


def result_columns(details: bool) -> tuple[str, ...]:
    return ("output", "finish_reason", "error") if details else ("output", "error")


def own_columns(columns: Mapping[str, Any], details: bool) -> dict[str, Any]:
    """The input's columns. One that has a result's name, as training data does, gets another."""
    taken, kept = result_columns(details), {}
    for name, value in columns.items():
        if name in taken:
            while name in columns:
                name = f"original_{name}"
        kept[name] = value
    return kept


def result(task: Task, reply: Reply | None, details: bool) -> Result:
    row = own_columns(task.columns, details)
    if error := _error(task, reply):
        return Result(row | {"error": error}, error)
    assert task.request and reply
    try:
        outputs, reasons = _outputs(task.request.path, reply.body)
    except (LookupError, TypeError, AttributeError):
        raise SagetextError(
            f"The reply to {task.place} is not one that a sagetext API gives. Check the URL."
        ) from None
    if task.wants_json:
        try:
            outputs = [json.loads(text) for text in outputs]
        except ValueError:
            error = _CUT_SHORT
    row["output"] = _one_or_all(outputs)
    if details:
        row["finish_reason"] = _one_or_all(reasons)
    return Result(row | {"error": error} if error else row, error)


def openai_result(task: Task, reply: Reply | None) -> Result:
    """A line of OpenAI's output file. Failed requests are in it too, in their places."""
    error = _error(task, reply)
    identifier = f"batch_req_{task.number + 1}"
    response = reply and {"status_code": reply.status, "request_id": identifier, "body": reply.body}
    code = "request_failed" if reply and reply.status >= 500 else "invalid_request"
    row = {
        "id": identifier,
        "custom_id": task.columns.get("custom_id"),
        "response": response,
        "error": error and {"code": code, "message": error},
    }
    return Result(row, error)


def _error(task: Task, reply: Reply | None) -> str | None:
    if reply is None:
        return task.problem
    return None if reply.status == 200 else error_in(reply.body).message


def _outputs(path: str, body: Any) -> tuple[list[Any], list[Any]]:
    """Each output of a reply, and why each ended."""
    if path == CHAT_COMPLETIONS:
        choices = body["choices"]
        outputs = [
            one["message"] if one["message"].get("tool_calls") else one["message"]["content"]
            for one in choices
        ]
        return outputs, [one["finish_reason"] for one in choices]
    if path == CHAT:
        return [body["response"]], [body.get("finish_reason")]
    if path == PREDICT:
        return [body["output"]], [None]
    return list(body["output"]), body.get("finish_reasons", [None])


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
