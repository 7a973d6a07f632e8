"""`sagetext init`: writes the files that a folder lacks."""

from dataclasses import dataclass, field
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.settings.file import FILE_NAME
from sagetext.starter.files import starter_files, with_name
from sagetext.starter.folder import AppFolder


@dataclass
class Created:
    written: list[Path] = field(default_factory=list)
    # Files that were there already, with other content.
    kept: list[Path] = field(default_factory=list)


def create_app(path: Path, name: str | None = None) -> Created:
    folder, files = AppFolder(path), starter_files()
    if name is not None:
        files[FILE_NAME] = with_name(files[FILE_NAME], name)
        if folder.has(FILE_NAME) and folder.read(FILE_NAME) != files[FILE_NAME]:
            raise SagetextError(
                f"--name cannot apply, because {path / FILE_NAME} exists already. Set name in that "
                "file, and run this without --name."
            )
    result = Created()
    for file, text in files.items():
        if not folder.has(file):
            folder.write(file, text)
            result.written.append(path / file)
        elif folder.read(file) != text:
            result.kept.append(path / file)
    folder.record(files)
    return result
