"""The libraries that an export needs: as a requirements file, or unpacked for a given Python."""

import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES
from sagetext.host.wheels import TORCH, torch_cpu_index

# Triton's Python backend is built against its image's numpy, and so is TorchServe's torch.
_THE_SERVERS_OWN = {"numpy"}
_ONLY_FOR_TORCH = {"mpmath", "networkx", "setuptools", "sympy"}
# pip must be told each glibc whose wheels will run. The images have 2.35 or later.
_GLIBC_TAGS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))


@dataclass(frozen=True)
class Platform:
    """The Linux machine that will run the packages."""

    python: str
    arm: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"3\.(1[1-9]|[2-9][0-9])", self.python):
            raise SagetextError(
                f"{self.python!r} is not a Python that sagetext runs on. Give the server's "
                "version, 3.11 or later, in the form 3.12."
            )


@dataclass(frozen=True)
class Packages:
    transformers: bool = False
    # The build of torch to bring. None where the server has its own, or none is needed.
    torch: Literal["cpu", "cuda"] | None = None

    @property
    def requirements(self) -> list[str]:
        return [*self._libraries, *([TORCH] if self.torch else [])]

    def install(self, folder: Path, platform: Platform) -> None:
        if self.torch == "cpu":
            _pip(folder, platform, "--index-url", torch_cpu_index(), f"{TORCH}+cpu")
        _pip(folder, platform, *(self._libraries if self.torch == "cpu" else self.requirements))

    @property
    def _libraries(self) -> list[str]:
        """The pins of our own image, so that a model answers alike in both."""
        pins = _pins("requirements.txt", _THE_SERVERS_OWN)
        if self.transformers:
            pins += _pins("requirements-torch.txt", set() if self.torch else _ONLY_FOR_TORCH)
        if self.torch == "cuda":
            pins += _pins("requirements-cuda.txt", set())
        return pins


def _pins(file: str, left_out: set[str]) -> list[str]:
    lines = (APP_FILES / "container" / file).read_text(encoding="utf-8").splitlines()
    pins = (line.partition("#")[0].strip() for line in lines)
    return [pin for pin in pins if pin and pin.partition("==")[0] not in left_out]


def _pip(folder: Path, platform: Platform, *arguments: str) -> None:
    if importlib.util.find_spec("pip") is None:
        raise SagetextError("Packing the libraries needs pip. Run: python -m ensurepip")
    machine = "aarch64" if platform.arm else "x86_64"
    command = [
        *(sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"),
        *("--no-deps", "--only-binary", ":all:", "--target", str(folder)),
        *("--implementation", "cp", "--python-version", platform.python),
        *(f"--platform={tag}_{machine}" for tag in _GLIBC_TAGS),
        *arguments,
    ]
    # Its progress is not the command's result.
    if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
        raise SagetextError(
            f"pip could not install the libraries for Python {platform.python} on {machine}. "
            "Its own message is above."
        )
