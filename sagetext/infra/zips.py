"""Zip files whose bytes depend on their content alone, on any system."""

import functools
import hashlib
import io
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from sagetext.host.paths import APP_FILES, PACKAGE

_FUNCTION_PACKAGES = ("__init__.py", "contract", "proxy", "lifecycle")
_SOURCE_SUFFIXES = {".py", ".json", ".html", ".css", ".js", ".txt", ".sh", ".jinja"}
_UNIX = 3


@functools.cache
def function_zip() -> Path:
    """The handlers in `lambda/`, beside the packages that they import."""
    packages = source_files(PACKAGE.parent, [f"sagetext/{name}" for name in _FUNCTION_PACKAGES])
    return write_zip(packages | source_files(APP_FILES / "lambda", ["."]))


def source_files(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Our own text files at or under each name, with the line ends that Linux needs.

    Caches, hidden files and editors' backups stay out, so that they never change a hash.
    """
    found = []
    for top in (root / name for name in names):
        found += [
            path
            for path in top.rglob("*")
            if path.suffix in _SOURCE_SUFFIXES
            and not any(part.startswith(".") for part in path.relative_to(top).parts)
        ]
        found += [] if top.is_dir() else [top]
    return {
        path.relative_to(root).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in found
    }


def write_zip(files: Mapping[str, bytes]) -> Path:
    """The file lasts as long as the process. The CDK uploads a zip file as it is."""
    buffer = io.BytesIO()
    # Stored, because two builds of zlib may compress the same bytes differently.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_STORED) as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)
            entry.create_system = _UNIX
            entry.external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
            archive.writestr(entry, files[name])
    content = buffer.getvalue()
    path = Path(_scratch_folder().name) / f"{hashlib.sha256(content).hexdigest()}.zip"
    path.write_bytes(content)
    return path


@functools.cache
def _scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="sagetext-")
