"""Turns rows into the bytes of a JSON Lines, CSV or TSV file."""

import codecs
import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
# Spreadsheets may trim leading space, and some also take the full-width forms of these signs.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d+)?\s*")
# Where the list separator is a semicolon, Excel starts a new cell there, even inside our quotes.
_FORMULA_AFTER_BREAK = re.compile(r'(?<=[;\t\r\n])(?=[ "]*(?:[=@]|[+-][^\r\n;]*[(|]))')


class JsonLinesFormat:
    header = b""

    def line(self, row: Mapping[str, Any]) -> bytes:
        return _encoded(json.dumps(row, ensure_ascii=False) + "\n")


class TableFormat:
    """No cell that it writes is a formula to a spreadsheet."""

    def __init__(self, columns: Sequence[str], delimiter: str) -> None:
        self._columns, self._delimiter = columns, delimiter
        # Without the byte-order mark, Excel reads the file in the system's code page.
        self.header = codecs.BOM_UTF8 + self.line({name: name for name in columns})

    def line(self, row: Mapping[str, Any]) -> bytes:
        text = io.StringIO()
        cells = (_cell(row.get(name)) for name in self._columns)
        csv.writer(text, delimiter=self._delimiter).writerow(cells)
        return _encoded(text.getvalue())


def is_table(path: Path) -> bool:
    """Raises for a name that is of no format that can be written."""
    if path.suffix.lower() not in (*_DELIMITERS, *_JSON_LINES):
        raise SagetextError(f"Cannot tell what to write in {path}. End its name in .jsonl or .csv.")
    return path.suffix.lower() in _DELIMITERS


def format_for(path: Path, columns: Sequence[str]) -> JsonLinesFormat | TableFormat:
    if is_table(path):
        return TableFormat(columns, _DELIMITERS[path.suffix.lower()])
    return JsonLinesFormat()


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if _NUMBER.fullmatch(text):
        return text
    return ("'" if _FORMULA.match(text) else "") + _FORMULA_AFTER_BREAK.sub("'", text)


def _encoded(text: str) -> bytes:
    """Half a surrogate pair, which JSON input can hold, is written as the escape that it was."""
    return text.encode(errors="backslashreplace")
