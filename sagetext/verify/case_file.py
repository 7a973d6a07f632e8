"""Reads the user's cases: a prompt on each line, JSON, JSON Lines, or a spreadsheet's CSV."""

import io
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.rows.columns import field_name
from sagetext.rows.reading import parse_rows, unreadable
from sagetext.rows.row import ExpectedHeader
from sagetext.verify.case_fields import read_case
from sagetext.verify.cases import CaseFile

MAX_FILE_BYTES = 10_000_000
MAX_CASES = 1000

_HEADER = ExpectedHeader(
    lambda names: any(field_name(name) in ("input", "text") for name in names),
    "a column named input (for prompts) or text (for dialogues). "
    "Add one, or put a prompt on each line of a .txt file.",
)


def read_cases(path: Path, encoding: str | None = None) -> CaseFile:
    cases, ignored = [], set[str]()
    try:
        for row in parse_rows(_contents(path), path, _HEADER, encoding):
            cases.append(read_case(row, ignored))
            if len(cases) > MAX_CASES:
                raise ValueError(f"it holds over {MAX_CASES:,} cases. Split it.")
    except ValueError as error:
        raise SagetextError(f"{path}: {error}") from None
    if not cases:
        raise SagetextError(f"{path} holds no prompt. Put one on each line.")
    return CaseFile(tuple(cases), tuple(sorted(ignored)))


def _contents(path: Path) -> io.BytesIO:
    """Read in one go, so that the file may be a pipe."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MAX_FILE_BYTES:
        raise SagetextError(f"{path} is over {MAX_FILE_BYTES:,} bytes. Split it.")
    return io.BytesIO(data)
