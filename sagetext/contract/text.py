"""Reading text as editors and shells really save it."""

import json


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, dropping a byte-order mark.

    Raises ValueError, with a message that can follow the name of the file or body.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"is not {error.encoding.upper()} text (see byte {error.start}). Save it as UTF-8."
        ) from None


def decode_lines(data: bytes) -> str:
    """`decode_text`, with every kind of line end turned into a newline."""
    return decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
