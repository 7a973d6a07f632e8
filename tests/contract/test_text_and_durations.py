import codecs
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sagetext.contract.text import decode_lines, decode_text
from sagetext.lifecycle.durations import format_duration, parse_duration

TEXT = '{"input": "Café 🦙"}'


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_reads_the_same_in_each_encoding(encoding):
    assert decode_text(TEXT.encode(encoding)) == TEXT


def test_big_endian_mark_is_dropped():
    assert decode_text(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")) == TEXT


def test_another_encoding_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        decode_text("Café au lait".encode("cp1252"))


def test_every_line_end_becomes_a_newline():
    assert decode_lines(b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [
        (30, 30),
        ("30", 30),
        (" 30 S ", 30),
        ("2 hours", 7200),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("1 day 2 hours", 93600),
        ("1w", 604800),
    ],
)
def test_spellings_of_a_duration(spelling, seconds):
    assert parse_duration(spelling) == timedelta(seconds=seconds)


@pytest.mark.parametrize("spelling", ["", "soon", "-5s", "0", "5 months", "1e3", "9999d", True])
def test_what_is_not_a_duration_is_refused(spelling):
    with pytest.raises(ValueError, match="Write"):
        parse_duration(spelling)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3650 * 86400))
def test_a_formatted_duration_reads_back(seconds):
    duration = timedelta(seconds=seconds)
    assert parse_duration(format_duration(duration)) == duration
