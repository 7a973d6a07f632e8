"""The app that `sagetext init` writes."""

import json
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES

_COPIED = (
    "app.py",
    "cdk.json",
    "package.json",
    "sagetext.toml",
    "stacks/*.py",
    "stacks/*.js",
    ".github/workflows/*",
)
_GITIGNORE = ".venv/\nnode_modules/\ncdk.out/\n__pycache__/\n"


@dataclass
class Written:
    written: list[Path] = field(default_factory=list)
    # Files that were there already, with other content.
    kept: list[Path] = field(default_factory=list)


def write_starter(folder: Path) -> Written:
    result = Written()
    for name, content in _starter_files().items():
        path = folder / name
        try:
            if path.exists() or path.is_symlink():
                if not path.is_file() or path.read_bytes() != content:
                    result.kept.append(path)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
        except OSError as error:
            raise SagetextError(
                f"Cannot write {path}: {error.strerror}. Choose another folder."
            ) from None
        result.written.append(path)
    return result


def requirement(origin: str | None) -> str:
    """A requirements file that installs sagetext from `origin`, pip's `direct_url.json`.

    It is never the bare name, which in a registry may be a stranger's package.
    """
    advice = "# The workflows install this. Name a git URL or a wheel that they can reach.\n"
    if not origin:
        return f"{advice}# sagetext @ git+https://HOST/OWNER/sagetext@COMMIT\n"
    source = json.loads(origin)
    url = source["url"]
    if checkout := source.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"{advice}sagetext @ {url}\n"


def _starter_files() -> dict[Path, bytes]:
    copies = {
        path.relative_to(APP_FILES): path.read_bytes()
        for pattern in _COPIED
        for path in sorted(APP_FILES.glob(pattern))
    }
    return copies | {
        Path(".gitignore"): _GITIGNORE.encode(),
        Path("requirements.txt"): requirement(_origin()).encode(),
    }


def _origin() -> str | None:
    try:
        return metadata.distribution("sagetext").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
