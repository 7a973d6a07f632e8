"""The files of the app that `sagetext init` writes."""

import json
import re
import tomllib
from importlib import metadata

from sagetext.contract.errors import SagetextError
from sagetext.host.paths import APP_FILES, PACKAGE
from sagetext.settings.file import FILE_NAME, load_settings
from sagetext.settings.schema import SCHEMA_FILE, schema_text

REQUIREMENTS = "requirements.txt"
REQUIREMENTS_ADVICE = (
    "# The workflows install this. Name a git URL or a wheel that they can reach.\n"
)

_COPIED = (
    "app.py",
    "cdk.json",
    "package.json",
    FILE_NAME,
    "stacks/*.py",
    "stacks/*.js",
    ".github/workflows/*",
)
_GITIGNORE = ".venv/\nnode_modules/\ncdk.out/\n__pycache__/\n"


def starter_files() -> dict[str, str]:
    """Each file's text, by its path in the app, with forward slashes."""
    copies = {
        path.relative_to(APP_FILES).as_posix(): path.read_text("utf-8")
        for pattern in _COPIED
        for path in sorted(APP_FILES.glob(pattern))
    }
    return copies | {
        "README.md": (PACKAGE / "starter" / "app_readme.md").read_text("utf-8"),
        SCHEMA_FILE: schema_text(),
        ".gitignore": _GITIGNORE,
        REQUIREMENTS: requirement(_origin()),
    }


def with_name(settings_text: str, typed: str) -> str:
    """The starter's settings under another name, which must suit each of its environments."""
    name = load_settings(None, {"name": typed}).name
    for environment in tomllib.loads(settings_text)["env"]:
        try:
            load_settings(None, {"name": f"{name}-{environment}"})
        except SagetextError:
            raise SagetextError(
                f"--name {name} leaves no room for -{environment}, which [env.{environment}] adds "
                "to it. A name has 40 characters at most, so choose a shorter one."
            ) from None
    return re.sub(r"^name = .*", f'name = "{name}"', settings_text, count=1, flags=re.MULTILINE)


def requirement(origin: str | None) -> str:
    """A requirements file that installs sagetext from `origin`, pip's `direct_url.json`.

    It is never the bare name, which in a registry may be a stranger's package.
    """
    if not origin:
        return f"{REQUIREMENTS_ADVICE}# sagetext @ git+https://HOST/OWNER/sagetext@COMMIT\n"
    source = json.loads(origin)
    url = source["url"]
    if checkout := source.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"{REQUIREMENTS_ADVICE}sagetext @ {url}\n"


def _origin() -> str | None:
    try:
        return metadata.distribution("sagetext").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
