"""Where sagetext keeps its own files."""

import os
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).resolve().parent.parent
# Holds `lambda/`, `container/` and the starter app: inside an installed wheel, or the clone.
APP_FILES = PACKAGE / "app_files" if (PACKAGE / "app_files").is_dir() else PACKAGE.parent
# The parts of the package that an image or an export holds. An image's tag is a hash of them, so
# the rest of the catalog stays out: a new price must not replace an endpoint.
SERVER_FILES = (
    *("__init__.py", "catalog/__init__.py", "catalog/instances.py"),
    *("contract", "engine", "host", "models", "server"),
)


def cache_folder() -> Path:
    """For prepared models and unpacked archives. `SAGETEXT_CACHE` moves it."""
    return Path(os.environ.get("SAGETEXT_CACHE") or user_cache_path("sagetext"))
