"""Server-sent events, written and read."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

CONTENT_TYPE = "text/event-stream"
# OpenAI's clients stop at this event.
DONE = "[DONE]"
# A comment, which clients skip. It keeps a hop from dropping a quiet stream.
KEEP_ALIVE = b": keep-alive\n\n"

_EVENT_END = re.compile(rb"\r?\n\r?\n")


class NamedEvent(dict[str, Any]):
    """An event whose `type` is also sent as its name."""


def is_json(reply: bytes) -> bool:
    """Whether a server's reply is one JSON value, and not events."""
    return reply.lstrip().startswith((b"{", b"["))


def encode_event(data: Any) -> bytes:
    name = f"event: {data['type']}\n" if isinstance(data, NamedEvent) else ""
    return f"{name}data: {DONE if data == DONE else json.dumps(data)}\n\n".encode()


def split_events(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Whole events, with their blank line, however the parts were cut. Half of one is dropped."""
    pending = b""
    for part in parts:
        pending += part
        while end := _EVENT_END.search(pending):
            yield pending[: end.end()]
            pending = pending[end.end() :]


def decode_events(parts: Iterable[bytes]) -> Iterator[Any]:
    """The JSON value of each event, or DONE."""
    for event in split_events(parts):
        lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
        if lines:
            data = b"\n".join(lines).decode()
            yield DONE if data == DONE else json.loads(data)
