"""Everything that a build reads, and the digest that names its result."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagetext.host.paths import APP_FILES, PACKAGE, SERVER_FILES
from sagetext.infra.zips import source_files
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import file_digest
from sagetext.models.folder import GENERATION, ModelFiles
from sagetext.models.source import HubSource, ModelSource, S3Source

MODEL_FOLDER = "inputs/model"
MODEL_ARCHIVE = "inputs/model.tar.gz"

# Smaller files travel together in one zip, which is made in memory.
_LARGEST_IN_ZIP = 8 << 20


def _own_files() -> dict[str, bytes | Path]:
    packages = source_files(PACKAGE.parent, [f"sagetext/{name}" for name in SERVER_FILES])
    return {**packages, **source_files(APP_FILES, ["container", "container/Dockerfile"])}


@dataclass
class BuildContext:
    """It starts with `container/` and the server's packages."""

    # By their path in the build. A Path is uploaded by itself, and only when its content changes.
    files: dict[str, bytes | Path] = field(default_factory=_own_files)
    # Goes into build.json, so that no setting passes through a shell or a variable.
    plan: dict[str, Any] = field(default_factory=dict)
    # Also goes into build.json, but only decides whether the build passes, so not into the digest.
    limits: dict[str, Any] = field(default_factory=dict)
    s3_model: S3Source | None = None

    def add_file(self, name: str, path: Path) -> None:
        self.files[name] = path if path.stat().st_size > _LARGEST_IN_ZIP else path.read_bytes()

    def add_model(self, source: ModelSource, task: str = GENERATION) -> ModelFiles | None:
        """Sets build.json's `source`. A model on this machine is checked, and returned."""
        if isinstance(source, HubSource):
            self.plan["source"] = str(source)
            return None
        if isinstance(source, S3Source):
            self.plan["source"] = f"./{MODEL_ARCHIVE}"
            self.s3_model = source
            return None
        model = fetch_model(source, task)
        self.plan["source"] = f"./{MODEL_FOLDER}"
        for path in model.other_files:
            self.add_file(f"{MODEL_FOLDER}/{path.name}", path)
        for path in model.weights:
            self.files[f"{MODEL_FOLDER}/{path.name}"] = path
        return model

    @property
    def digest(self) -> str:
        """Follows content, never a timestamp or a place on this machine."""
        hashes = {
            name: file_digest(file) if isinstance(file, Path) else hashlib.sha256(file).hexdigest()
            for name, file in self.files.items()
        }
        described = json.dumps([hashes, self.plan, str(self.s3_model)], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def with_plan(self, **more: Any) -> dict[str, bytes | Path]:
        """The files, and build.json."""
        plan = json.dumps(self.plan | self.limits | more, indent=2, sort_keys=True)
        return self.files | {"build.json": plan.encode()}
