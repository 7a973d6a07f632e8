"""Rows from JSON: the items of an array, or any number of values one after another.

`json` reads what fits on a line, and ijson streams what does not.
"""

import contextlib
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ijson

from sagetext.rows.row import MAX_ROW_CHARACTERS, FormatError, Row, too_long

_SPACE = re.compile(r"[\s\ufeff]*")
_STRAY_TEXT = re.compile(r'\s*[^\s{"\ufeff]')
# How a line starts that belongs to the value of the line before.
_INSIDE = (" ", "\t", "}")
_CONSTANT = re.compile("NaN|-?Infinity")
_WORD_CHARACTERS = string.ascii_letters + string.digits + "+-."


class _Repeating(dict[str, Any]):
    """An object that gives the name `repeated` twice."""

    repeated: str


def json_rows(lines: Iterator[str]) -> Iterator[Row]:
    """A broken line of JSON Lines is one bad row. Any other fault ends the file.

    A long line that holds an array may come in pieces.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
    for number, (line, following) in enumerate(itertools.pairwise(itertools.chain(lines, [""])), 1):
        place, at = f"line {number}", _after_space(line, 0)
        try:
            while at < len(line):
                value, end = decoder.raw_decode(line, at)
                if isinstance(value, list):
                    yield from (_row(f"item {index}", item) for index, item in enumerate(value, 1))
                elif _STRAY_TEXT.match(line, end):
                    raise json.JSONDecodeError("Extra data", line, end)
                else:
                    yield _row(place, value)
                at = _after_space(line, end)
        except json.JSONDecodeError as error:
            if line[at] == "[" or line[at:].strip() == "{" or following.startswith(_INSIDE):
                break
            column = max(len(line[: error.pos].rstrip()), at) + 1
            yield Row(place, problem=_not_json(f"{place}, column {column}", error.msg))
        except (RecursionError, ValueError):
            raise _too_deep(number) from None
    else:
        return
    yield from _Stream(itertools.chain([line[at:], following], lines), number).rows()


class _Stream:
    """The rest of a file whose values span lines, or whose array is one long line."""

    def __init__(self, lines: Iterator[str], first_line: int) -> None:
        self._line, self._row_characters = first_line, 0
        self._events = self._parse(lines)

    def rows(self) -> Iterator[Row]:
        try:
            for event in self._events:
                in_array = event[0] == "start_array"
                for number, start in enumerate(
                    self._until("end_array") if in_array else [event], 1
                ):
                    self._row_characters = 0
                    place = f"item {number}" if in_array else f"line {self._line}"
                    yield _row(place, self._value(*start))
        except (ijson.JSONError, json.JSONDecodeError) as error:
            cause = re.sub(r"( at \d+|: line .*)$", "", str(error))[:100]
            raise FormatError(_not_json(f"line {self._line}", cause)) from None
        except RecursionError:
            raise _too_deep(self._line) from None

    def _until(self, closing: str) -> Iterator[tuple[str, Any]]:
        return iter(self._events.__next__, (closing, None))

    def _value(self, kind: str, value: Any) -> Any:
        if kind == "start_array":
            return [self._value(*event) for event in self._until("end_array")]
        if kind == "start_map":
            names = (name for _, name in self._until("end_map"))
            return _object([(name, self._value(*next(self._events))) for name in names])
        return value

    def _parse(self, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        # The compiled backends spoil half a surrogate pair, and refuse large integers.
        backend = ijson.get_backend("python")
        parser = backend.basic_parse_coro(events, multiple_values=True, use_float=True)
        held = ""
        try:
            for line, following in itertools.pairwise(itertools.chain(filter(None, lines), [""])):
                self._row_characters += len(line)
                if self._row_characters > MAX_ROW_CHARACTERS:
                    raise too_long(f"the value at line {self._line}")
                ready, held = _whole_tokens(held + line + ("" if following else "\n"))
                parser.send(ready.encode())
                yield from events
                events.clear()
                if held.endswith("\n"):
                    raise ijson.JSONError("Unterminated string")
                self._line += bool(following) and line.endswith("\n")
            parser.close()
            yield from events
        finally:
            # A parser that is left inside a value would complain as it is collected.
            with contextlib.suppress(ijson.JSONError):
                parser.close()


def _whole_tokens(text: str) -> tuple[str, str]:
    """What ijson can take of the text, and the unfinished token at its end.

    ijson frees its buffer only between tokens, and refuses the NaN that Python writes.
    """
    # Spelled this way, each quote that is left opens or closes a string.
    parts = text.replace("\\\\", "\\u005c").replace('\\"', "\\u0022").split('"')
    if len(parts) % 2:
        last = parts[-1]
        parts[-1] = last.rstrip(_WORD_CHARACTERS)
        held = last[len(parts[-1]) :]
    else:
        held = '"' + parts.pop()
    # A long string is held over many calls, and searching it in each would take seconds.
    if _CONSTANT.search(" ".join(parts[::2])):
        parts[::2] = [
            _CONSTANT.sub(lambda found: json.dumps(_constant(found[0])), part)
            for part in parts[::2]
        ]
    return '"'.join(parts) + " ", held


def _after_space(line: str, at: int) -> int:
    return next(_SPACE.finditer(line, at)).end()


def _constant(name: str) -> str | None:
    """NaN is how pandas writes a value that is missing."""
    return None if name == "NaN" else name


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeating = _Repeating(members)
    ((repeating.repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
    return repeating


def _row(place: str, value: Any) -> Row:
    inside = [value]
    for one in inside:
        if isinstance(one, _Repeating):
            return Row(place, value, f"{place} gives {one.repeated[:50]!r} twice. Keep one.")
        if isinstance(one, dict | list):
            inside += one.values() if isinstance(one, dict) else one
    return Row(place, value)


def _not_json(place: str, cause: str) -> str:
    return (
        f"{place} is not valid JSON ({cause.removesuffix(' at')}). "
        "It needs straight double quotes, and allows no comment or trailing comma."
    )


def _too_deep(line: int) -> FormatError:
    return FormatError(f"line {line} is nested too deeply, or holds a number that is too long.")
