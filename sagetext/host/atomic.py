"""Writes a folder or a file atomically: it appears complete, or not at all."""

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from sagetext.contract.errors import SagetextError

_STAGING = ".partial-"
_LOCK = "lock"


def write_atomically(
    out: Path,
    fill: Callable[[Path], object],
    *,
    pack: Callable[[Path, Path], object] | None = None,
    fix: str = "Make room, or name another place.",
) -> None:
    """Calls `fill` on an empty staging folder, and then renames that to `out`.

    `out` must be missing or an empty folder. With `pack`, `out` is instead the file that
    `pack(folder, file)` writes. `fix` ends the message for a write that fails.
    """
    try:
        out = out.resolve()
        # Replacing the working folder would strand the user's shell, and a mount cannot be renamed.
        in_place = out.is_dir() and (out == Path.cwd() or os.path.ismount(out))
        home = out if in_place else out.parent
        home.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(home, out.name)
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SagetextError(f"{out} is not an empty folder. Remove it, or name another.")
        with (
            tempfile.TemporaryDirectory(dir=home, prefix=f".{out.name}{_STAGING}") as staging,
            FileLock(Path(staging, _LOCK)),
        ):
            # The temporary folder is private to this user, and the server may run as another.
            result = Path(staging, "folder")
            result.mkdir()
            fill(result)
            if pack:
                pack(result, result := Path(staging, "file"))
            _move(result, out, in_place=in_place)
    except OSError as error:
        raise SagetextError(f"Cannot write {out}: {error.strerror or error}. {fix}") from None


def _move(result: Path, out: Path, *, in_place: bool) -> None:
    if in_place:
        for entry in list(result.iterdir()):
            entry.rename(out / entry.name)
        return
    if out.exists():
        out.rmdir()
    result.rename(out)


def _clear_abandoned(home: Path, name: str) -> None:
    """A writer holds its lock until it ends, so a free lock marks one that was killed."""
    for lock in list(home.glob(f".{glob.escape(name)}{_STAGING}*/{_LOCK}")):
        with contextlib.suppress(Timeout, OSError):
            with FileLock(lock, blocking=False):
                pass
            shutil.rmtree(lock.parent)


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well.

    It keeps the old file's mode, unless it is `private` to this user.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.new")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            if path.exists() and not private:
                shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link where the file system allows one, since weights are large."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    # A link shares its mode, and the server may run as another user.
    if source.stat().st_mode & stat.S_IROTH:
        with contextlib.suppress(OSError):
            target.hardlink_to(source.resolve())
    if not target.exists():
        shutil.copyfile(source, target)
