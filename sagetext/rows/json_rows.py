"""Rows from JSON: the items of an array, or any number of values one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sagetext.rows.row import MAX_ROW_CHARACTERS, FormatError, Row, too_long

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_STRAY_TEXT = re.compile(r'[ \t]*[^\s{"]')


def json_rows(start: str, rest: TextIO) -> Iterator[Row]:
    """A broken line of JSON Lines is one bad row. Any other fault ends the file."""
    scanner = _Scanner(start, rest)
    while first := scanner.next_character():
        if first == "[":
            yield from _array_items(scanner)
            continue
        place = f"line {scanner.line}"
        try:
            yield scanner.row(place, ends_line=True)
        except json.JSONDecodeError as error:
            problem = scanner.explain(error)
            if not scanner.skip_lone_line():
                raise FormatError(problem) from None
            yield Row(place, problem=problem)


def _array_items(scanner: "_Scanner") -> Iterator[Row]:
    scanner.advance(1)
    number = 0
    try:
        while (character := scanner.next_character()) != "]":
            if number:
                if character != ",":
                    raise scanner.error("Expecting ',' or ']'")
                scanner.advance(1)
                scanner.next_character()
            number += 1
            yield scanner.row(f"item {number}")
    except json.JSONDecodeError as error:
        raise FormatError(scanner.explain(error)) from None
    scanner.advance(1)


class _Scanner:
    """A window on the text, which always reaches the end of the value being read."""

    def __init__(self, start: str, rest: TextIO) -> None:
        self.line = 1
        self._column = 1
        self._unread, self._rest = start, rest
        self._text, self._at = "", 0
        self._repeated: str | None = None
        # Python writes a missing number as NaN.
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._object,
            parse_constant=lambda name: None if name == "NaN" else name,
        )

    def next_character(self) -> str:
        """Skips white space. Empty at the end of the file."""
        while True:
            self.advance(next(_SPACE.finditer(self._text, self._at)).end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self, count: int) -> None:
        self.line, self._column = self._position(self._at + count)
        self._at += count

    def row(self, place: str, *, ends_line: bool = False) -> Row:
        value, end = self._decode()
        if ends_line and _STRAY_TEXT.match(self._text, end):
            raise json.JSONDecodeError("Extra data", self._text, end)
        self.advance(end - self._at)
        if self._repeated is not None:
            return Row(place, value, f"{place} gives {self._repeated[:50]!r} twice. Keep one.")
        return Row(place, value)

    def error(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._at)

    def explain(self, error: json.JSONDecodeError) -> str:
        # A line that was cut short is only found out at the start of the next.
        end = len(self._text[: error.pos].rstrip())
        line, column = self._position(max(end, self._at))
        return (
            f"line {line}, column {column} is not valid JSON ({error.msg.removesuffix(' at')}). "
            "It needs straight double quotes, and allows no comment or trailing comma."
        )

    def skip_lone_line(self) -> bool:
        """False where the value may go on in the next line, as an indented object does."""
        while (end := self._text.find("\n", self._at, len(self._text) - 1)) < 0:
            if not self._read_more():
                end = len(self._text)
                break
        line, following = self._text[self._at : end], self._text[end + 1 : end + 2]
        if line.strip() == "{" or following in (" ", "\t", "}"):
            return False
        self.advance(len(line))
        return True

    def _decode(self) -> tuple[Any, int]:
        while True:
            self._repeated = None
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend a fault on a finished line.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise
            except RecursionError:
                raise FormatError(f"line {self.line} is nested too deeply to be a row.") from None
            except ValueError:
                raise FormatError(f"line {self.line} holds a number that is too long.") from None
            else:
                # A number at the window's edge may have more digits, or an exponent, beyond it.
                if end + 2 < len(self._text) or not self._read_more():
                    return value, end

    def _read_more(self) -> bool:
        kept = self._text[self._at :]
        if len(kept) > MAX_ROW_CHARACTERS:
            raise too_long(f"the value at line {self.line}")
        size = max(_CHUNK, len(kept))
        more, self._unread = self._unread[:size] or self._rest.read(size), self._unread[size:]
        if more:
            self._text, self._at = kept + more, 0
        return bool(more)

    def _position(self, index: int) -> tuple[int, int]:
        lines = self._text.count("\n", self._at, index)
        if not lines:
            return self.line, self._column + index - self._at
        return self.line + lines, index - self._text.rfind("\n", self._at, index)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for name, value in pairs:
            if name in members:
                self._repeated = name
            members[name] = value
        return members
