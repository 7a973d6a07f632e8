import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sagetext.cli import COMMANDS, build_app
from sagetext.contract.errors import SagetextError
from sagetext.host import extras

SLOW_IMPORTS = {"aws_cdk", "boto3", "httpx", "numpy", "llvmlite", "pydantic", "rich", "torch"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shows_an_example(command):
    result = CliRunner().invoke(build_app((command,)), [command, "--help"])
    assert result.exit_code == 0
    assert f"sagetext {command}" in result.stdout.partition("Example")[2]


def test_help_lists_every_command_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "sagetext", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & SLOW_IMPORTS
    assert all(f"sagetext {name}" in result.stdout for name in COMMANDS)
    assert "...\n" not in result.stdout.partition("Commands:")[2]


def test_a_missing_extra_comes_with_its_install_command(monkeypatch):
    monkeypatch.setattr(extras.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SagetextError, match=r'verify needs torch.*pip install ".*\[torch\]'):
        extras.require_extra("torch", "verify")
