"""A user's own Python, as the build receives it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.contract.text import decode_lines
from sagetext.host.handler_files import files_under
from sagetext.infra.image.context import BuildContext

_FOLDER = "inputs/handler"
_REQUIREMENTS = "inputs/requirements.txt"
_IMPORTS_TORCH = re.compile(rb"^\s*(?:from|import [\w., ]*?)\s*\b(?:torch|transformers)\b", re.M)
_REQUIRES_TORCH = re.compile(r"^\s*(?:torch|transformers)(?![\w.-])", re.M | re.I)


@dataclass(frozen=True, kw_only=True)
class Handler:
    """A class with `load()` and `predict()`, served at `POST /predict`.

    Args:
        file: The Python file that defines it.
        class_name: The class.
        requirements: A pip requirements file. Default: none.
        files: Helper files and folders. Default: none.
        models: Hub models that it loads, since an endpoint cannot download. Default: none.
    """

    file: Path
    class_name: str
    requirements: Path | None = None
    files: Sequence[Path] = ()
    models: Sequence[str] = ()


def add_handler(context: BuildContext, handler: Handler) -> bool:
    """Returns whether it needs torch."""
    file = _existing(handler.file, "handler")
    helpers = [_existing(path, "handler_files") for path in handler.files]
    # Each keeps its place relative to the others, so imports and relative paths still work.
    root = Path(os.path.commonpath([path.parent for path in (file, *helpers)]))

    def in_build(path: Path) -> str:
        return f"{_FOLDER}/{path.relative_to(root).as_posix()}"

    paths = [path for top in (file, *helpers) for path in files_under(top)]
    for path in paths:
        context.add_file(in_build(path), path)
    context.plan |= {
        "handler": f"{in_build(file)}:{handler.class_name}",
        "handler_files": [in_build(path) for path in helpers],
        "handler_models": list(handler.models),
    }
    requirements = _add_requirements(context, handler.requirements) if handler.requirements else ""
    return bool(_REQUIRES_TORCH.search(requirements)) or any(
        _IMPORTS_TORCH.search(path.read_bytes()) for path in paths if path.suffix == ".py"
    )


def _add_requirements(context: BuildContext, path: Path) -> str:
    try:
        text = decode_lines(_existing(path, "handler_requirements").read_bytes())
    except (OSError, ValueError) as error:
        raise SagetextError(f"handler_requirements: {path} {error}") from None
    context.files[_REQUIREMENTS] = text.encode()
    context.plan["handler_requirements"] = _REQUIREMENTS
    return text


def _existing(path: Path, setting: str) -> Path:
    if not path.exists():
        raise SagetextError(f"{setting}: {path} does not exist. Check the path.")
    return Path(os.path.normpath(path.absolute()))
