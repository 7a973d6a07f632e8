"""What people call a prompt's columns."""

import functools
import re
from collections.abc import Collection

from sagetext.contract.errors import suggestion

ALIASES = {
    **dict.fromkeys(("prompt", "prompts", "inputs"), "input"),
    **dict.fromkeys(("max_tokens", "max_new_tokens"), "length"),
    "persona": "personality",
    "top_k": "k",
    "top_p": "p",
}
_DECIMAL_COMMA = re.compile(r"^\s*(\d+),(\d\d?)\s*$")


@functools.lru_cache(1024)
def plain_name(written: str) -> str:
    """`Max new-tokens ` becomes `max_new_tokens`."""
    return re.sub(r"[\s-]+", "_", written.strip().lower())


def field_name(written: str) -> str:
    """The request field that a column stands for, if it stands for one."""
    return ALIASES.get(plain_name(written), plain_name(written))


def misspelling(name: str, known: Collection[str]) -> str | None:
    """The field that `name` is a typo of. `prompt_id` and `prompt2` are not typos."""
    meant = suggestion(name, known, cutoff=0.8)
    if meant is None or re.fullmatch(rf"(.+_)?{meant.removesuffix('s')}s?(_.+|\d+)", name):
        return None
    return None if name.endswith(f"_{meant}") else meant


def with_decimal_point(cell: str) -> str:
    """`0,7` becomes `0.7`. `1,000` could mean two numbers, so it stays as it is."""
    return _DECIMAL_COMMA.sub(r"\1.\2", cell)
