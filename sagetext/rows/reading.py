"""Reads JSON Lines, JSON, CSV, TSV or plain lines, a row at a time, in constant memory."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from sagetext.contract.errors import SagetextError
from sagetext.rows.json_rows import json_rows
from sagetext.rows.row import MAX_ROW_CHARACTERS, ExpectedHeader, FormatError, Row, too_long
from sagetext.rows.table_rows import table_rows

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*[{"]|\{\s*")')
# What comes along when text is copied from a page of Markdown.
_FENCES = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_BINARY_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a document. Save it as CSV UTF-8, or text",
    (b"\x1f\x8b",): "compressed. Unpack it first",
    (b"PAR1",): "a Parquet file. Save it as JSON Lines or CSV",
}


def read_rows(path: Path, header: ExpectedHeader, encoding: str | None = None) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            yield from parse_rows(file, path, header, encoding)
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> SagetextError:
    return SagetextError(f"Cannot read {path}: {error.strerror or error}.")


def parse_rows(
    file: BinaryIO, path: Path, header: ExpectedHeader, encoding: str | None = None
) -> Iterator[Row]:
    """`file` must be seekable. Without `encoding`, it is UTF-8, or UTF-16 as PowerShell writes."""
    start = file.read(4)
    file.seek(0)
    for signatures, description in _BINARY_FORMATS.items():
        if start.startswith(signatures):
            raise SagetextError(f"{path} is {description}.")
    try:
        text = io.TextIOWrapper(file, encoding or json.detect_encoding(start))
    except LookupError:
        raise SagetextError(
            f"--encoding {encoding} is no text encoding. Use a name such as cp1252 or shift_jis."
        ) from None
    try:
        with text:
            yield from _rows(text, path.suffix.lower(), header)
    except UnicodeError:
        raise SagetextError(
            f"{path} is not {text.encoding.upper().removesuffix('-SIG')} text. Save it as UTF-8, "
            "or name its encoding: Excel's plain CSV in Western languages is --encoding cp1252."
        ) from None
    except FormatError as error:
        raise SagetextError(f"{path}: {error}") from None


def _rows(text: TextIO, suffix: str, header: ExpectedHeader) -> Iterator[Row]:
    start = text.read(MAX_ROW_CHARACTERS // 8).removeprefix("\ufeff")
    if fenced := _FENCES.fullmatch(start):
        start = fenced[1]
    if suffix in JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(start):
        return json_rows(start, text)
    lines = _lines(start, text)
    if suffix in TABLE_SUFFIXES:
        return table_rows(lines, header, "\t" if suffix == ".tsv" else ",")
    return _plain_rows(lines, header)


def _lines(start: str, rest: TextIO) -> Iterator[str]:
    first = io.StringIO(start + rest.readline(MAX_ROW_CHARACTERS + 1))
    others = iter(lambda: rest.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(itertools.chain(first, others), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"line {number}")
        # Files that were joined with `cat` have a byte-order mark at each joint.
        yield line.removeprefix("\ufeff")


def _plain_rows(lines: Iterator[str], header: ExpectedHeader) -> Iterator[Row]:
    first = next(lines, "")
    lines = itertools.chain([first], lines)
    # Excel's "Unicode Text" and "Text (Tab delimited)" are tables with the suffix .txt.
    if "\t" in first.strip() and header.matches([cell.strip() for cell in first.split("\t")]):
        yield from table_rows(lines, header, "\t")
        return
    for number, line in enumerate(lines, 1):
        # Nobody sees a space at a line's end, but a model does.
        if line.strip():
            yield Row(f"line {number}", line.rstrip())
