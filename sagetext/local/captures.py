"""The captures of `sagetext local`, in a folder of the app's."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from pathlib import Path

from sagetext.host.atomic import replacing


class FolderStore:
    """The same files under the same names as in the bucket."""

    def __init__(self, app: Path) -> None:
        self.folder = app / ".sagetext" / "captures"

    def __str__(self) -> str:
        return str(self.folder)

    def put(self, name: str, data: bytes) -> None:
        # The folder ignores itself, so it stays out of git whatever the app's .gitignore says.
        ignore = self.folder / ".gitignore"
        if not ignore.exists():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            ignore.write_text("*\n")
        with replacing(self.folder / name) as file:
            file.write(data)

    def get(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def names(self, *, prefix: str = "", after: str = "") -> Iterator[str]:
        start = prefix[: prefix.rfind("/") + 1]
        return (name for name in self._walk(start, after) if name.startswith(prefix))

    def _walk(self, folder: str, after: str) -> Iterator[str]:
        try:
            with os.scandir(self.folder / folder) as entries:
                names = sorted(folder + entry.name + "/" * entry.is_dir() for entry in entries)
        except (FileNotFoundError, NotADirectoryError):
            return
        for name in names:
            if not name.endswith("/"):
                yield from [name] if name > after else []
            elif name > after or after.startswith(name):
                yield from self._walk(name, after)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def expire(self, retention_days: int) -> None:
        """Deletes each day's folder once all of it is past the retention."""
        today = datetime.now(UTC).date()
        for day in self.folder.glob("????-??-??"):
            with contextlib.suppress(ValueError):
                if (today - date.fromisoformat(day.name)).days > retention_days:
                    shutil.rmtree(day)
