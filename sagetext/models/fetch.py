"""Brings a model onto this machine, wherever it is."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from sagetext.contract.errors import SagetextError
from sagetext.host.paths import cache_folder
from sagetext.models.archive import unpack
from sagetext.models.cache import cached_folder
from sagetext.models.fingerprint import file_digest
from sagetext.models.folder import GENERATION, ModelFiles, check_copy, check_folder
from sagetext.models.source import ArchiveSource, FolderSource, HubSource, ModelSource, S3Source

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def fetch_model(
    source: ModelSource, task: str = GENERATION, *, s3_client: "S3Client | None" = None
) -> ModelFiles:
    """Download and unpack into the cache as needed, then check. A folder is used where it is."""
    match source:
        case FolderSource(path):
            return check_folder(path, task)
        case ArchiveSource(path):
            if not path.is_file():
                raise SagetextError(f"The archive {path} does not exist. Check the model setting.")
            return _unpacked(
                source, file_digest(path), lambda out: unpack(path, out, str(path)), task
            )
        case HubSource():
            from sagetext.models.hub import download

            return download(source, task)
        case S3Source():
            return _from_s3(source, task, s3_client)


def _from_s3(source: S3Source, task: str, client: "S3Client | None") -> ModelFiles:
    from sagetext.models import s3

    exact = source if source.version or source.etag else s3.current_object(source, client)

    def fill(out: Path) -> None:
        # No member is unpacked under a name that starts so.
        archive = out / "._model.tar.gz"
        s3.download(exact, archive, client)
        unpack(archive, out, str(source))
        archive.unlink()

    return _unpacked(source, hashlib.sha256(str(exact).encode()).hexdigest(), fill, task)


def _unpacked(
    source: ModelSource, digest: str, fill: Callable[[Path], None], task: str
) -> ModelFiles:
    folder = cached_folder(cache_folder() / "unpacked" / digest[:32], fill)
    return check_copy(folder, task, str(source))
