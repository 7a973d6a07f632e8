"""Recognises a Triton model repository in the `model` setting, and reads its configs."""

import functools
import os
import re
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from sagetext.contract.backends import CALL_TENSOR
from sagetext.contract.errors import SagetextError, did_you_mean
from sagetext.export.artifact import IMAGE_PYTHON, REPOSITORY_FOLDER
from sagetext.infra.backends import pbtxt
from sagetext.infra.image.context import MODEL_ARCHIVE, BuildContext
from sagetext.models.formats.foreign import refuse_foreign
from sagetext.models.sources.address import (
    ArchiveSource,
    FolderSource,
    HubSource,
    ModelSource,
    S3Source,
)
from sagetext.settings import Settings

_CONFIG = "config.pbtxt"
_MAX_CONFIG_BYTES = 1 << 20
_FASTER_TRANSFORMER = re.compile(rb"""(?m)^\s*backend\s*:\s*["']fastertransformer""")
_LITTER = ("__pycache__", "__MACOSX", ".env", ".venv")


@dataclass
class _Listing:
    folders: set[PurePosixPath] = field(default_factory=set)
    files: set[PurePosixPath] = field(default_factory=set)
    # The content of each config.pbtxt, by its folder.
    configs: dict[PurePosixPath, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Repository:
    source: ModelSource
    # The one that SageMaker serves. An ensemble loads its own members.
    model: str
    # Empty where there is none, or it is not on this machine.
    config: pbtxt.Message = field(default_factory=dict)

    @property
    def is_export(self) -> bool:
        return any(tensor["name"] == CALL_TENSOR for tensor in self._tensors("input"))

    @property
    def metadata(self) -> dict[str, Any]:
        """What Triton's own metadata route would say, which SageMaker does not offer."""
        inputs, outputs = self._tensors("input"), self._tensors("output")
        if not inputs or not outputs:
            return {"name": self.model}
        platform = pbtxt.text(self.config, "platform") or pbtxt.text(self.config, "backend")
        return {"name": self.model, "platform": platform, "inputs": inputs, "outputs": outputs}

    def build_context(self) -> BuildContext:
        context = BuildContext(plan={"kind": "repository", "model": self.model})
        if isinstance(self.source, FolderSource):
            listing = _list_folder(self.source.path)
            for file in sorted(listing.files):
                context.add_file(f"{REPOSITORY_FOLDER}/{file}", self.source.path / file)
            context.plan["folders"] = sorted(map(str, listing.folders))
        elif isinstance(self.source, ArchiveSource):
            context.files[MODEL_ARCHIVE] = self.source.path
            context.plan["source"] = MODEL_ARCHIVE
        else:
            context.add_model(self.source)
        return context

    def _tensors(self, direction: str) -> list[dict[str, Any]]:
        batch = [-1] if int(pbtxt.text(self.config, "max_batch_size", "0")) else []
        return [
            {
                "name": pbtxt.text(tensor, "name"),
                "datatype": pbtxt.text(tensor, "data_type")
                .removeprefix("TYPE_")
                .replace("STRING", "BYTES"),
                "shape": batch + [int(size) for size in pbtxt.texts(tensor, "dims")],
            }
            for tensor in pbtxt.messages(self.config, direction)
        ]


def own_repository(settings: Settings) -> Repository | None:
    """None where `model` is a checkpoint, which the build exports."""
    source, chosen = settings.source, settings.triton_model
    if chosen and isinstance(source, HubSource) and not settings.existing_endpoint:
        raise SagetextError(
            f"triton_model: {source} is a Hub id, not a Triton repository. Set model to the "
            "repository's folder, .tar.gz or s3:// address, or leave triton_model out."
        )
    if isinstance(source, HubSource | S3Source):
        return Repository(source, chosen) if chosen else None
    listing = _Listing()
    if source.path.is_dir():
        listing = _list_folder(source.path)
    elif source.path.is_file() and isinstance(source, ArchiveSource):
        listing = _list_archive(source.path, source.path.stat().st_mtime_ns)
    return _choose(source, listing, chosen) if listing.configs or chosen else None


def _choose(source: ModelSource, listing: _Listing, chosen: str | None) -> Repository:
    # No image has that backend any more. The advice is the same as for its bare weights.
    if any(_FASTER_TRANSFORMER.search(config) for config in listing.configs.values()):
        refuse_foreign(str(source), ["1-gpu/config.ini"])
    if PurePosixPath() in listing.configs:
        raise SagetextError(
            f"model: {source} is one Triton model. Name the repository: the folder that holds it."
        )
    versioned = {folder.parent for folder in listing.folders if folder.name.isdecimal()}
    candidates = listing.configs.keys() | {folder for folder in versioned if folder.name}
    depth = min((len(folder.parts) for folder in candidates), default=0)
    models = {folder.name: folder for folder in candidates if len(folder.parts) == depth}
    if not models:
        raise SagetextError(
            f"triton_model: {source} is not a Triton repository, which has a NAME/1/ for each "
            "model. Check the model setting, or leave triton_model out."
        )
    found = {name: _read(source, name, listing.configs.get(models[name], b"")) for name in models}
    name = chosen or _only_model(source, found)
    if name not in found:
        raise SagetextError(f"triton_model: {source} has no {name!r}. {did_you_mean(name, found)}")
    for member in sorted({name} | _members(found[name])):
        if models.get(member) not in versioned:
            raise SagetextError(
                f"model: {source} has no {member}/1/, or other numbered version, so Triton could "
                "not load it. Even an ensemble needs that folder, and git drops an empty one."
            )
    if found[name].is_export and models[name] / "1" / "packages" not in listing.folders:
        raise SagetextError(
            f"model: {source} was exported without its libraries, and Triton's image installs "
            f"none. Export it with --python {IMAGE_PYTHON}, or set model to the checkpoint."
        )
    return found[name]


def _only_model(source: ModelSource, found: dict[str, Repository]) -> str:
    members = {name for repository in found.values() for name in _members(repository)}
    names = sorted(found.keys() - members)
    if len(names) != 1:
        raise SagetextError(
            f"triton_model: SageMaker serves one model of a repository, and {source} has "
            f"{', '.join(sorted(found))}. Set triton_model to one of them."
        )
    return names[0]


def _members(repository: Repository) -> set[str]:
    schedules = pbtxt.messages(repository.config, "ensemble_scheduling")
    steps = (step for schedule in schedules for step in pbtxt.messages(schedule, "step"))
    return {pbtxt.text(step, "model_name") for step in steps}


def _read(source: ModelSource, name: str, content: bytes) -> Repository:
    try:
        repository = Repository(source, name, pbtxt.parse(content.decode()))
        repository.metadata  # noqa: B018
    except ValueError as error:
        raise SagetextError(
            f"model: Triton could not read {name}/{_CONFIG} in {source}: {error}. Correct it, and "
            "save it as UTF-8 with no byte-order mark."
        ) from None
    if (named := pbtxt.text(repository.config, "name", name)) != name:
        raise SagetextError(
            f"model: {name}/{_CONFIG} in {source} names the model {named!r}. Triton needs the "
            "name and the folder to agree: rename one."
        )
    return repository


def _is_litter(name: str) -> bool:
    return name.startswith(("._", ".git", ".DS_Store", ".ipynb_")) or name in _LITTER


def _list_folder(root: Path) -> _Listing:
    listing = _Listing()
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        place = PurePosixPath(Path(parent).relative_to(root).as_posix())
        listing.folders.add(place)
        kept = (name for name in names if not _is_litter(name) and Path(parent, name).is_file())
        listing.files.update(place / name for name in kept)
        if place / _CONFIG in listing.files:
            with Path(parent, _CONFIG).open("rb") as config:
                listing.configs[place] = config.read(_MAX_CONFIG_BYTES)
    return listing


@functools.cache
def _list_archive(path: Path, changed: int) -> _Listing:
    """Reading it means unpacking all of it, so that is done once."""
    listing = _Listing()
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if any(map(_is_litter, name.parts)):
                    continue
                listing.folders.update(name.parents)
                (listing.folders if member.isdir() else listing.files).add(name)
                if name.name == _CONFIG and (config := archive.extractfile(member)):
                    listing.configs[name.parent] = config.read(_MAX_CONFIG_BYTES)
    except (tarfile.TarError, EOFError, OSError, KeyError, zlib.error):
        raise SagetextError(
            f"model: {path} is truncated, damaged or not a tar archive. Make it again with: "
            "tar --dereference -czf model.tar.gz -C FOLDER ."
        ) from None
    return listing
