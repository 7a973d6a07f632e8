"""Text into and out of a terminal."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator

from sagetext.contract.errors import SagetextError
from sagetext.contract.text import decode_lines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decode_input(data: bytes, source: str) -> str:
    try:
        return decode_lines(data)
    except ValueError as error:
        raise SagetextError(f"{source} {error}") from None


def write_text(text: str) -> None:
    """Writes at once. A terminal gets no control character, since it would act on one."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


@contextlib.contextmanager
def line(start: str = "") -> Iterator[Callable[[str], None]]:
    """Writes pieces after `start`, then ends the line, so that an error gets one of its own."""
    begun = False

    def write(piece: str) -> None:
        nonlocal begun
        write_text(piece if begun else start + piece)
        begun = True

    try:
        yield write
        write("")
    finally:
        if begun:
            write_text("\n")


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
