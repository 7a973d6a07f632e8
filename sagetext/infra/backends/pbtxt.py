"""Reads protobuf's text format without a schema. Only Triton's own packages have its schema."""

import re
from collections import deque

# Every field is a list, since any may be repeated.
Message = dict[str, list["str | Message"]]

_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">"}
_SKIPPED = ("#", ",", ";", ":")


def parse(text: str) -> Message:
    """Raises ValueError where the text is not one message."""
    tokens = deque(token for token in _TOKEN.findall(text) if not token.startswith(_SKIPPED))
    tokens.append("")
    try:
        return _message(tokens, "")
    except (IndexError, RecursionError):
        raise ValueError("a bracket is not closed") from None


def texts(message: Message, field: str) -> list[str]:
    return [value for value in message.get(field, []) if isinstance(value, str)]


def text(message: Message, field: str, default: str = "") -> str:
    return next(iter(texts(message, field)), default)


def messages(message: Message, field: str) -> list[Message]:
    return [value for value in message.get(field, []) if isinstance(value, dict)]


def _message(tokens: deque[str], closer: str) -> Message:
    message: Message = {}
    while (name := tokens.popleft()) != closer:
        if not name.isidentifier():
            raise ValueError(
                f"{name[:40]!r} is out of place" if name else "a bracket is not closed"
            )
        values = message.setdefault(name, [])
        if tokens[0] == "[":
            tokens.popleft()
            while tokens[0] != "]":
                values.append(_value(tokens))
            tokens.popleft()
        else:
            values.append(_value(tokens))
            # Adjacent string literals are concatenated.
            while isinstance(values[-1], str) and tokens[0].startswith(("'", '"')):
                values[-1] += tokens.popleft()[1:-1]
    return message


def _value(tokens: deque[str]) -> "str | Message":
    token = tokens.popleft()
    if token in _CLOSERS:
        return _message(tokens, _CLOSERS[token])
    return token[1:-1] if token.startswith(("'", '"')) else token
