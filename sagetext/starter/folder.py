"""An app's folder, and the checksums that tell which of its files the user has edited."""

import hashlib
import itertools
import json
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.contract.text import decode_lines
from sagetext.host.atomic import replacing
from sagetext.settings.cdk_context import read_json

RECORD = ".sagetext-init.json"
_RECORD_VERSION = 1


class AppFolder:
    """Files are named by their path in the app, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._recorded = _read_record(path / RECORD) if (path / RECORD).is_file() else {}

    @property
    def written_before(self) -> set[str]:
        """The files that an earlier `init` wrote, whether or not they are still here."""
        return set(self._recorded)

    def has(self, name: str) -> bool:
        return (self.path / name).exists() or (self.path / name).is_symlink()

    def read(self, name: str) -> str:
        """With plain newlines, since git may check a file out with others. Empty if unreadable."""
        try:
            return decode_lines((self.path / name).read_bytes())
        except (OSError, ValueError):
            return ""

    def came_from(self, name: str, text: str) -> bool:
        """Whether `text` is what an earlier `init` wrote under this name."""
        return self._recorded.get(name) == _checksum(text)

    def is_unedited(self, name: str) -> bool:
        return not (self.path / name).is_symlink() and self.came_from(name, self.read(name))

    def write(self, name: str, text: str) -> None:
        """By a rename, so that a failure cannot leave half a file, which would look edited."""
        path = self.path / name
        try:
            with replacing(path) as file:
                file.write(text.encode())
        except OSError as error:
            raise _refusal("write", path, error) from None

    def set_aside(self, name: str) -> Path:
        """Renames a file to NAME.orig, or to a name after that where an earlier one is there."""
        endings = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        kept = next(f"{name}.orig{end}" for end in endings if not self.has(f"{name}.orig{end}"))
        try:
            return (self.path / name).rename(self.path / kept)
        except OSError as error:
            raise _refusal("rename", self.path / name, error) from None

    def remove(self, name: str) -> None:
        try:
            (self.path / name).unlink()
        except OSError as error:
            raise _refusal("remove", self.path / name, error) from None

    def record(self, files: dict[str, str]) -> None:
        """Saves the checksum of each of these files that the folder now holds unchanged."""
        same = {name: _checksum(text) for name, text in files.items() if self.read(name) == text}
        checksums = dict(sorted((self._recorded | same).items()))
        if checksums != self._recorded:
            record = {"version": _RECORD_VERSION, "files": checksums}
            self.write(RECORD, json.dumps(record, indent=2) + "\n")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _read_record(path: Path) -> dict[str, str]:
    record = read_json(path)
    version, files = record.get("version"), record.get("files")
    if isinstance(version, int) and version > _RECORD_VERSION:
        raise SagetextError(f"A newer sagetext wrote {path}. Upgrade sagetext first.")
    # An upgrade may delete a recorded file, so none may lie outside the app.
    if not isinstance(files, dict) or any(Path(n).anchor or ".." in Path(n).parts for n in files):
        raise SagetextError(
            f"{path} is damaged. Restore it from git, or delete it: files that have changed in "
            "sagetext will then count as edited."
        )
    return files


def _refusal(verb: str, path: Path, error: OSError) -> SagetextError:
    return SagetextError(
        f"Cannot {verb} {path}: {error.strerror}. Choose another folder, or make this one writable."
    )
