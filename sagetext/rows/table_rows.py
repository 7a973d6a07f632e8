"""Rows from a table: CSV and TSV as spreadsheets and shells save them, or a workbook's sheet."""

import csv
import datetime
import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from sagetext.rows.row import MAX_ROW_CHARACTERS, ExpectedHeader, FormatError, Row

_DELIMITERS = ",;\t|"
# A title may stand above the header, so it is looked for in this many lines.
_HEADER_LINES = 20
# Excel's way to state the delimiter.
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')

csv.field_size_limit(MAX_ROW_CHARACTERS)


@dataclass(frozen=True)
class _Header:
    row: int
    # Empty in a sheet, whose cells are apart already.
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """Up to the last column that has one."""
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    @property
    def spaced(self) -> bool:
        """A header typed as `id, input` shows that such a space is no part of a prompt."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def table_rows(lines: Iterator[str], expected: ExpectedHeader, usual: str) -> Iterator[Row]:
    """`usual` is the delimiter of a table whose header has only one column."""
    top = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(top).strip() and len(top) < _HEADER_LINES:
        return
    stated = _STATED_DELIMITER.fullmatch(top[0])
    delimiters = stated[1] if stated else usual + _DELIMITERS.replace(usual, "")
    readings = [
        _Header(number, delimiter, cells)
        for delimiter in delimiters
        for number, cells in enumerate(csv.reader(top, delimiter=delimiter), 1)
    ]
    header = _find_header(readings, expected)
    yield from _rows(_records(itertools.chain(top, lines), header), header)


def _rows(records: Iterator[list[str]], header: _Header) -> Iterator[Row]:
    names = header.names
    for number, cells in enumerate(records, 1):
        filled = [cell.strip() for cell in cells if cell.strip()]
        # Files that were joined with `cat` repeat their header.
        repeats_header = len(names) > 1 and filled == [name for name in names if name]
        if number <= header.row or not filled or repeats_header:
            continue
        value = {
            name or f"column {index}": cell
            for index, (name, cell) in enumerate(
                itertools.zip_longest(names, cells, fillvalue=""), 1
            )
            if name or cell.strip()
        }
        problem = None
        if header.delimiter and any(cell.strip() for cell in cells[len(names) :]):
            problem = (
                f"row {number} has more cells than the header. "
                f"Put double quotes around a cell that holds {header.delimiter!r}."
            )
        yield Row(f"row {number}", value, problem, in_table=True)


def _find_header(readings: list[_Header], expected: ExpectedHeader) -> _Header:
    candidates = [one for one in readings if expected.matches(one.names)]
    if not candidates:
        filled = ((one.delimiter or ", ").join(one.names) for one in readings if one.names)
        first = next(filled, "")[:100]
        raise FormatError(
            f"it starts with {first!r}, and has no header with {expected.description}"
        )
    # The first row wins, whatever its delimiter: below it, any prompt may hold the word "text".
    header = min(candidates, key=lambda one: (one.row, -len(one.cells)))
    _refuse_ambiguity(header, candidates, readings)
    named = [name for name in header.names if name]
    if len(set(named)) < len(named):
        raise FormatError(f"row {header.row} names a column twice. Keep one of them.")
    return header


def _refuse_ambiguity(header: _Header, candidates: list[_Header], readings: list[_Header]) -> None:
    width = len(header.names)
    for other in candidates:
        if other is header or len(other.names) == 1:
            continue
        if other.row == header.row:
            raise FormatError(
                f"its header could be split at {header.delimiter!r} or at {other.delimiter!r}. "
                "Say which in a new first line, such as sep=;"
            )
        if width == 1:
            quoting = f", and put double quotes around a cell that holds {other.delimiter!r}"
            raise FormatError(
                f"row {header.row} or row {other.row} could be its header. Delete any title above "
                f"the header{quoting if other.delimiter else ''}."
            )
    for above in readings:
        filled = sum(map(bool, above.names))
        if above.delimiter == header.delimiter and above.row < header.row and filled >= width > 1:
            raise FormatError(
                f"row {header.row} looks like its header, but row {above.row} looks like data. "
                "Make the header the first row."
            )


def _records(lines: Iterator[str], header: _Header) -> Iterator[list[str]]:
    """Most programs but spreadsheets write TSV with no quoting, so there a quote may be text."""
    taken: list[str] = []
    returned: deque[str] = deque()

    def next_line() -> str:
        taken.append(returned.popleft() if returned else next(lines, ""))
        return taken[-1]

    line_number = 1
    while True:
        taken.clear()
        reader = csv.reader(
            iter(next_line, ""),
            delimiter=header.delimiter,
            strict=True,
            skipinitialspace=header.spaced,
        )
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if header.delimiter != "\t":
                raise FormatError(
                    f"line {line_number} is not valid CSV ({error}). Check its double quotes."
                ) from None
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].removesuffix("\n").split("\t")
        if cells is None:
            return
        line_number += len(taken)
        yield cells


def sheet_rows(file: BinaryIO, expected: ExpectedHeader) -> Iterator[Row]:
    """The first is that of the leftmost tab, so a hidden sheet or a chart does not count."""
    try:
        with CalamineWorkbook.from_filelike(file) as workbook:
            shown = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            ]
            sheet = workbook.get_sheet_by_name(shown[0]) if shown else None
    except CalamineError as error:
        raise FormatError(
            f"it cannot be read as a workbook ({str(error)[:100]}). Copy its table into a new "
            ".xlsx with no password. If it is text, give it a suffix such as .csv."
        ) from None
    if sheet and sheet.height:
        records = (list(map(_text, cells)) for cells in sheet.iter_rows())
        top = list(itertools.islice(records, _HEADER_LINES))
        readings = [_Header(number, "", cells) for number, cells in enumerate(top, 1)]
        yield from _rows(itertools.chain(top, records), _find_header(readings, expected))


def _text(cell: object) -> str:
    """As in a CSV, since a workbook holds the id 7 as 7.0, and a date as a moment."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # Spreadsheets show 15 digits, which hides the error of a sum such as 0.1 + 0.2.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return re.sub("\r\n?", "\n", str(cell))
