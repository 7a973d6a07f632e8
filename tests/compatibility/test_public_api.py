"""Every name that was released still imports, and takes the calls that it took."""

import importlib
import re
from pathlib import Path

import pytest

from sagetext import MOVED_MODULES
from tests.compatibility.surface import breaks, find, signature, split
from tests.fixtures.tools import ROOT

LINES = Path(__file__).with_name("released_api.txt").read_text("utf-8").splitlines()
RELEASED = dict(split(line) for line in LINES if line and not line.startswith("#"))


def test_every_released_name_keeps_its_signature():
    broken = []
    for path, released in RELEASED.items():
        try:
            broken += [f"{path}: {why}" for why in breaks(released, signature(find(path)))]
        except (ImportError, AttributeError) as error:
            broken.append(f"{path}: {error}")
    assert broken == []


@pytest.mark.parametrize(("old", "new"), MOVED_MODULES.items())
def test_a_moved_path_gives_the_same_module(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
    assert importlib.import_module(new).__spec__.name == new


def test_the_page_lists_all_that_each_public_module_exports():
    page = (ROOT / "docs" / "python-api.md").read_text("utf-8")
    rows = re.findall(r"^\| `(sagetext[\w.]*)` \| (`.*?`) \|", page, re.MULTILINE)
    assert len(rows) >= 9
    for name, cell in rows:
        module, listed = importlib.import_module(name), set(re.findall(r"`(\w+)`", cell))
        assert all(hasattr(module, each) for each in listed), name
        assert listed >= set(getattr(module, "__all__", ())), name


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("(a, b=1, *, c=2, d=3)", None),
        ("(a, b=1, **more)", None),
        ("(a, b=1, c=2)", None),
        ("(a, b=1)", "c is gone"),
        ("(a, d=0, b=1, *, c=2)", "b has moved"),
        ("(a, *, b=1, c=2)", "b has moved"),
        ("(a, b=5, *, c=2)", "the default of b has changed"),
        ("(a, b=1, *, c)", "the default of c has changed"),
        ("(a, b=1, *, c=2, d)", "d is new and required"),
        ("", "it is no longer a function"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, reason):
    assert breaks("(a, b=1, *, c=2)", new) == ([reason] if reason else [])
