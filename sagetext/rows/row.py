"""One row of a file, whatever the file's format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Several times a request's limit, since a row may hold columns that are never sent.
MAX_ROW_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class Row:
    # Where the user can find it, such as "line 3".
    place: str
    # A line's text, a table's cells by column name, or any JSON value.
    value: Any = None
    # Why this row cannot be read, as a sentence that starts with its place. Later rows still can.
    problem: str | None = None
    # A table's cells are all text, and an empty one stands for a value that was left out.
    in_table: bool = False


@dataclass(frozen=True)
class ExpectedHeader:
    """How to tell a table's header from a title above it, and from its data."""

    matches: Callable[[list[str]], bool]
    # Completes "it has no header with ...", and gives the fix.
    description: str


class FormatError(ValueError):
    """A fault after which no row can be trusted. The message follows the file's name."""


def too_long(place: str) -> FormatError:
    return FormatError(f"{place} is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
