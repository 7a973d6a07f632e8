"""Checksums of a folder's files, which find damage that leaves a file's size as it was.

They guard against accidents, not against tampering, and are checked at every start. So they are
CRC-32, which zlib-ng computes with vector instructions, several times as fast as Python's zlib.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zlib_ng import zlib_ng

CHECKSUMS = "sagetext-checksums.json"

_VERSION = 1
# A file has one checksum for each part of this size, so that several threads can share it.
_PART = 32 << 20
_BLOCK = 256 << 10
_MOST_THREADS = 8


def seal(folder: Path) -> None:
    """Records the size and the checksums of every file under `folder`."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    names = [name for path in paths if (name := path.relative_to(folder).as_posix()) != CHECKSUMS]
    record = {"version": _VERSION, "files": _measure(folder, names)}
    (folder / CHECKSUMS).write_text(json.dumps(record), encoding="utf-8")


def find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, as a clause. Files added since do not count."""
    try:
        recorded = dict(json.loads((folder / CHECKSUMS).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{CHECKSUMS} is missing or damaged"
    for name in recorded:
        if not (folder / name).is_file():
            return f"{name} is missing"
    for name, found in _measure(folder, list(recorded)).items():
        if found != recorded[name]:
            return f"{name} has changed since it was written"
    return None


def _measure(folder: Path, names: list[str]) -> dict[str, list[int]]:
    """For each file, its size and then the checksum of each part."""
    measured = {name: [(folder / name).stat().st_size] for name in names}
    parts = [(name, start) for name in names for start in range(0, measured[name][0], _PART)]
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        checksums = pool.map(lambda part: _checksum(folder / part[0], part[1]), parts)
        for (name, _), checksum in zip(parts, checksums, strict=True):
            measured[name].append(checksum)
    return measured


def _checksum(path: Path, start: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART // _BLOCK):
            checksum = zlib_ng.crc32(file.read(_BLOCK), checksum)
    return checksum
