"""`sagetext init --upgrade`: replaces the files that the user never edited."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES
from sagetext.settings.file import FILE_NAME
from sagetext.starter.files import REQUIREMENTS, REQUIREMENTS_ADVICE, starter_files
from sagetext.starter.folder import AppFolder

# The app runs without these, so one that the user deleted is not written again.
_OPTIONAL = (".github/", ".gitignore", "README.md")


@dataclass
class Upgraded:
    written: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    # For each edited file, a unified diff from it to the starter's.
    diffs: dict[Path, str] = field(default_factory=dict)
    # Edited files that need the earlier Python files, none of which was therefore replaced.
    blockers: list[Path] = field(default_factory=list)


def upgrade_app(path: Path) -> Upgraded:
    folder = _existing_app(path)
    files = starter_files()
    files[FILE_NAME] = _upgraded_settings(folder, files[FILE_NAME])
    retired = sorted(name for name in folder.written_before - files.keys() if folder.has(name))
    blockers = _blockers(folder, retired)
    result = Upgraded(blockers=[path / name for name in blockers])

    for name, text in files.items():
        if not folder.has(name):
            wanted = not (name.startswith(_OPTIONAL) and name in folder.written_before)
        elif folder.read(name) == text:
            continue
        elif not (wanted := _is_replaceable(folder, name, text)) and not folder.came_from(
            name, text
        ):
            result.diffs[path / name] = _diff(name, folder.read(name), text)
        if wanted and not (blockers and name.endswith(".py")):
            folder.write(name, text)
            result.written.append(path / name)
    for name in retired:
        if not folder.is_unedited(name):
            result.diffs[path / name] = _diff(name, folder.read(name), "")
        elif not (blockers and name.endswith(".py")):
            folder.remove(name)
            result.removed.append(path / name)
    folder.record(files)
    return result


def _existing_app(path: Path) -> AppFolder:
    if path.resolve() == APP_FILES:
        raise SagetextError(f"{APP_FILES} is sagetext's own source. Upgrade it with `git pull`.")
    if not ((path / FILE_NAME).is_file() and (path / "cdk.json").is_file()):
        raise SagetextError(
            f"There is no app in {path.resolve()}. Run this in your app's folder, or write one "
            "with `sagetext init`."
        )
    return AppFolder(path)


def _upgraded_settings(folder: AppFolder, starter: str) -> str:
    """An upgrade never changes a setting. It only adds the line that names the schema."""
    text = folder.read(FILE_NAME)
    return text if "#:schema" in text else f"{starter.splitlines()[0]}\n{text}"


def _is_replaceable(folder: AppFolder, name: str, new: str) -> bool:
    if name != REQUIREMENTS or name in folder.written_before:
        return folder.is_unedited(name)
    # 0.1.0 left no checksum for this file, whose text depends on where sagetext came from. Only
    # a local path, or another commit of the same repository, is surely not the user's choice.
    old = folder.read(name)
    local = re.fullmatch(rf"{re.escape(REQUIREMENTS_ADVICE)}(# .*|sagetext @ file:///\S+)\n", old)
    return bool(local) or re.sub(r"@[0-9a-f]{40}$", "", old) == re.sub(r"@[0-9a-f]{40}$", "", new)


def _blockers(folder: AppFolder, retired: list[str]) -> list[str]:
    """A retired module that is edited, or that an edited file imports, must keep running."""
    modules = [name for name in retired if name.endswith(".py")]
    sources = [*folder.path.glob("*.py"), *folder.path.glob("stacks/**/*.py")]
    names = sorted(source.relative_to(folder.path).as_posix() for source in sources)
    return [
        name
        for name in names
        if not folder.is_unedited(name)
        and any(name == module or _imports(folder.read(name), module) for module in modules)
    ]


def _imports(source: str, module: str) -> bool:
    statement = rf"^\s*(from|import)\s.*\b{re.escape(Path(module).stem)}\b"
    return re.search(statement, source, re.MULTILINE) is not None


def _diff(name: str, yours: str, ours: str) -> str:
    lines = difflib.unified_diff(
        yours.splitlines(), ours.splitlines(), f"yours/{name}", f"sagetext/{name}", lineterm=""
    )
    return "".join(f"{line}\n" for line in lines)
