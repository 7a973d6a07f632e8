"""Models on the Hugging Face Hub. Its library keeps the cache, whose files appear atomically."""

import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from sagetext.contract.errors import SagetextError
from sagetext.models import layout
from sagetext.models.discovery import Form, form_of, no_weights_error
from sagetext.models.fingerprint import file_digest
from sagetext.models.gguf.facts import GgufFacts
from sagetext.models.gguf.names import choose, models_among, parts_of
from sagetext.models.progress import notice
from sagetext.models.sources.address import HubSource

_GPT2 = HubSource("openai-community/gpt2")
_TIMEOUT_SECONDS = 20
_UNQUANTIZED = ("F64", "F32", "F16", "BF16")
_TOKEN_ADVICE = "set HF_TOKEN here, and hub_token_secret for the build"


class HubUnreachableError(SagetextError):
    pass


def current_commit(source: HubSource) -> str:
    return _list_files(source)[0]


def parameter_count(source: HubSource) -> int | None:
    """None where the Hub does not say, as for weights that are not in safetensors.

    Quantized weights are left out, since they take less memory than their count suggests.
    """
    counts = _model_info(source).safetensors
    if counts is None:
        return None
    return sum(count for dtype, count in counts.parameters.items() if dtype in _UNQUANTIZED)


def small_json(source: HubSource, name: str) -> dict[str, Any] | None:
    """One of the repository's JSON files, or None where it has no such file."""
    commit, names = _list_files(source)
    # What lies beside a GGUF file is not read with it.
    if name not in names or _gguf_parts(source, names):
        return None
    return layout.read_json(_fetch(source, name, commit))


def gguf_facts(source: HubSource) -> GgufFacts | None:
    """None for a model in another format. Reads no further than each part's header."""
    commit, names = _list_files(source)
    parts = _gguf_parts(source, names)
    return _read_gguf_facts(source, parts, commit) if parts else None


def download_description(source: HubSource) -> Path:
    """The folder of all but the weights. With no network, it is what was fetched before."""
    try:
        commit, names = _list_files(source)
    except HubUnreachableError:
        path = huggingface_hub.try_to_load_from_cache(
            source.repository, layout.CONFIG, revision=source.revision
        )
        folder = Path(path).parent if isinstance(path, str) else None
        if folder and any((folder / name).exists() for name in layout.VOCABULARY_NAMES):
            return folder
        raise
    if layout.CONFIG not in names:
        raise SagetextError(f"{source} has no {layout.CONFIG}. Name a whole model.")
    # The vocabulary comes last, so a folder that has one has the rest.
    known = {*layout.SMALL_FILES, *layout.STEP_FILES}
    wanted = sorted(set(names) & known, key=layout.VOCABULARY_NAMES.count)
    *_, last = (_fetch(source, name, commit) for name in wanted)
    return last.parent


def download(source: HubSource) -> Path:
    """The folder of what serving needs, or a GGUF file. Offline, it is what was fetched before."""
    try:
        commit, listed = _list_files(source)
    except HubUnreachableError:
        if path := (None if source.variant else _cached(source)) or _cached_gguf(source):
            return path
        raise
    if parts := _gguf_parts(source, listed):
        return _download_gguf(source, parts, commit)
    names = [name for name in listed if "/" not in name]
    entry = _entry(str(source), names)
    steps = _step_files(listed) if layout.MODULES in names else []
    # The oldest saves of sentence-transformers have their weights in the first step's folder.
    last = entry or (steps and layout.MODULES)
    if not last:
        raise no_weights_error(str(source), listed)
    # The weights come last, so a download that has them has everything.
    known = (layout.ADAPTER_CONFIG, *layout.SMALL_FILES, *layout.STEP_FILES)
    small = [name for name in known if name in names and name != last]
    *_, path = (_fetch(source, name, commit) for name in (*steps, *small, last))
    for shard in layout.shard_names(path) if layout.is_index(last) else []:
        _fetch(source, shard, commit)
    if source.revision != commit and small:
        # Asking by the branch's name records its commit, for use offline.
        _fetch(source, small[0], source.revision)
    return path.parent


def _step_files(listed: list[str]) -> list[str]:
    """What serving needs from the folders of sentence-transformers' steps."""
    folders: dict[str, list[str]] = {}
    for folder, _, name in (path.partition("/") for path in listed):
        if layout.STEP_FOLDER.fullmatch(folder):
            folders.setdefault(folder, []).append(name)
    return [
        f"{folder}/{name}"
        for folder, names in folders.items()
        for name in (*layout.SMALL_FILES, *layout.BODY_CONFIGS, layout.weights_entry(names))
        if name in names
    ]


def download_gpt2_vocabulary() -> Path:
    *_, path = (_fetch(_GPT2, name, None) for name in ("vocab.json", "merges.txt"))
    return path.parent


def _gguf_parts(source: HubSource, listed: list[str]) -> list[str]:
    """The files of the GGUF model that is meant. Unless one is named, a checkpoint wins."""
    models = models_among(listed)
    names = [name for name in listed if "/" not in name]
    if source.variant is None and (not models or _entry(str(source), names)):
        return []
    name = source.repository
    parts = parts_of(choose(name, models, source.variant, lambda variant: f"{name}:{variant}"))
    if missing := [part for part in parts if part not in listed]:
        raise SagetextError(f"{name} lacks {missing[0]}. Choose another of its GGUF models.")
    return parts


def _download_gguf(source: HubSource, parts: list[str], commit: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(source.repository, parts[0], revision=commit)
    if not isinstance(cached, str):
        # A file that cannot be served is refused before gigabytes are downloaded.
        _read_gguf_facts(source, parts, commit)
    paths = [_fetch(source, part, commit) for part in parts]
    if source.revision != commit:
        # Asking by the branch's name records its commit, for use offline.
        _fetch(source, parts[0], source.revision)
    return paths[0]


def _read_gguf_facts(source: HubSource, parts: list[str], commit: str) -> GgufFacts:
    from sagetext.models.gguf.config import read_facts
    from sagetext.models.gguf.header import Header, joined, read_header

    def header_of(name: str) -> Header:
        url = huggingface_hub.hf_hub_url(source.repository, name, revision=commit)
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        with (
            _explained(source),
            huggingface_hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as reply,
        ):
            hf_raise_for_status(reply)
            chunks, size = reply.iter_bytes(), int(reply.headers.get("Content-Length", sys.maxsize))
            return read_header(f"{source.repository}:{name}", lambda _: next(chunks, b""), size)

    return read_facts(joined([header_of(name) for name in parts]))


def _cached_gguf(source: HubSource) -> Path | None:
    """The first file of an earlier download, if it is complete and intact."""
    revision = source.revision or "main"
    with suppress(errors.CacheNotFound, SagetextError):
        for repository in huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos:
            for snapshot in repository.revisions if repository.repo_id == source.repository else ():
                if revision in (snapshot.commit_hash, *snapshot.refs):
                    folder = snapshot.snapshot_path
                    names = [one.file_path.relative_to(folder).as_posix() for one in snapshot.files]
                    paths = [folder / part for part in _gguf_parts(source, names)]
                    return paths[0] if paths and all(map(_is_intact, paths)) else None
    return None


def _entry(label: str, names: list[str]) -> str | None:
    """The file that holds the weights, or lists them."""
    match form_of(label, names):
        case Form.ADAPTER:
            return next((name for name in layout.ADAPTER_WEIGHTS if name in names), None)
        case Form.NEMO_FILE:
            return layout.nemo_files(names)[0]
    return layout.weights_entry(names)


def _fetch(source: HubSource, name: str, revision: str | None) -> Path:
    def fetch(again: bool) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                source.repository, name, revision=revision, force_download=again
            )
        )

    with _explained(source):
        if _is_intact(path := fetch(again=False)):
            return path
        notice(f"Repairing the Hub's cache: its copy of {name} from {source} is damaged.")
        return fetch(again=True)


def _is_intact(path: Path) -> bool:
    """The cache links each file to a blob that is named by its hash: Git's, or else SHA-256."""
    blob = path.readlink().name if path.is_symlink() else ""
    if re.fullmatch(r"[0-9a-f]{40}", blob):
        data = path.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() == blob
    return not re.fullmatch(r"[0-9a-f]{64}", blob) or file_digest(path) == blob


def _cached(source: HubSource) -> Path | None:
    """The folder of an earlier download, if it is complete and intact."""
    for name in (layout.ADAPTER_CONFIG, layout.CONFIG, layout.MODULES):
        path = huggingface_hub.try_to_load_from_cache(
            source.repository, name, revision=source.revision
        )
        if isinstance(path, str):
            folder = Path(path).parent
            files = {file.name: file for file in folder.iterdir() if file.is_file()}
            entry = _entry(str(source), list(files))
            if entry is None and any(folder.glob("0_*")) and layout.MODULES in files:
                entry = layout.MODULES
            steps = folder.glob("[0-9]*_*/*")
            if entry is None or not all(map(_is_intact, (*files.values(), *steps))):
                return None
            shards = layout.shard_names(files[entry]) if layout.is_index(entry) else []
            return folder if files.keys() >= set(shards) else None
    return None


def _list_files(source: HubSource) -> tuple[str, list[str]]:
    info = _model_info(source)
    return str(info.sha), [file.rfilename for file in info.siblings or []]


def _model_info(source: HubSource) -> "huggingface_hub.ModelInfo":
    with _explained(source):
        return huggingface_hub.HfApi().model_info(
            source.repository, revision=source.revision, timeout=_TIMEOUT_SECONDS
        )


@contextmanager
def _explained(source: HubSource) -> Iterator[None]:
    name = source.repository
    try:
        yield
    except SagetextError:
        raise
    except errors.GatedRepoError:
        raise SagetextError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub, then {_TOKEN_ADVICE}."
        ) from None
    except errors.RevisionNotFoundError:
        raise SagetextError(
            f"{name} has no revision {source.revision!r}. "
            "After the @, give one of its branches, tags or commits."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _not_found(name) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise _not_found(name) from None
        raise HubUnreachableError(
            f"The Hugging Face Hub answered {status} for {source}. Try again later."
        ) from None
    # Which HTTP library's errors come through depends on the version of the Hub's.
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise SagetextError(
                f"Cannot store {source}: {error.strerror}. "
                "Make room, or set HF_HOME to another folder."
            ) from None
        raise HubUnreachableError(
            f"Cannot reach the Hugging Face Hub for {source} ({type(error).__name__}). "
            "Check the network and HF_HUB_OFFLINE, or set model to a folder."
        ) from None


def _not_found(name: str) -> SagetextError:
    return SagetextError(
        f"{name} is neither a folder here nor a model that the Hugging Face Hub will show. "
        f"Check its spelling. If it is private, {_TOKEN_ADVICE}."
    )
