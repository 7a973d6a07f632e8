"""What gives the image a new tag, and so replaces a running endpoint."""

import shutil

import pytest

from sagetext.host.paths import PACKAGE
from sagetext.infra.image import BuildContext, context


@pytest.mark.parametrize(
    ("edited", "same"),
    [("catalog/prices.py", True), ("settings/model.py", True), ("engine/engine.py", False)],
)
def test_only_an_edit_of_the_servers_code_changes_the_tag(tmp_path, monkeypatch, edited, same):
    before = BuildContext().digest
    copy = shutil.copytree(PACKAGE, tmp_path / "sagetext", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(context, "PACKAGE", copy)
    assert BuildContext().digest == before
    (copy / edited).write_bytes((copy / edited).read_bytes() + b"# Edited.\n")
    assert (BuildContext().digest == before) == same
