"""Turns a checkpoint into a prepared folder."""

import ctypes
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from sagetext.contract.errors import SagetextError
from sagetext.engine.prepared import (
    FORMAT,
    TOKENIZER,
    PreparedModel,
    Quality,
    RunnerKind,
)
from sagetext.engine.requests import Precision
from sagetext.host.paths import cache_folder
from sagetext.models.cache import cached_folder
from sagetext.models.families import why_torch
from sagetext.models.fingerprint import content_hash, fingerprint
from sagetext.models.folder import ModelFiles
from sagetext.models.layout import read_json
from sagetext.models.tokenizer import load_tokenizer

RunnerChoice = Literal["auto", "onnx", "torch"]
# Called with one line as each stage begins, and with what was measured.
Progress = Callable[[str], None]


def prepare_cached(
    files: ModelFiles,
    *,
    precision: Precision,
    runner: RunnerChoice = "auto",
    progress: Progress | None = None,
) -> PreparedModel:
    """Prepares these files once for this user, however many processes ask."""
    kind = _runner_kind(files, runner)
    out = cache_folder() / "prepared" / f"{content_hash(files)[:24]}-{kind}-{precision}-{FORMAT}"
    cached_folder(out, lambda work: _fill(files, work, kind, precision, progress or _silent))
    return PreparedModel.open(out)


def prepare_model(
    files: ModelFiles,
    out: Path,
    *,
    precision: Precision,
    runner: RunnerChoice = "auto",
    progress: Progress | None = None,
) -> PreparedModel:
    """`out` must be missing or empty. If this fails, it is left as it was."""
    kind = _runner_kind(files, runner)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SagetextError(f"{out} is not an empty folder. Remove it, or name another.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        # The temporary folder is private to this user, and the server may run as another.
        work = Path(scratch, "model")
        work.mkdir()
        _fill(files, work, kind, precision, progress or _silent)
        if out.exists():
            out.rmdir()
        work.rename(out)
    return PreparedModel.open(out)


def _silent(line: str) -> None:
    pass


def _runner_kind(files: ModelFiles, choice: RunnerChoice) -> RunnerKind:
    missing = why_torch(files.config)
    if missing and choice == "onnx":
        raise SagetextError(f"The tuned engine does not implement {missing}. Use the torch runner.")
    return "torch" if missing or choice == "torch" else "onnx"


def _fill(
    files: ModelFiles, out: Path, kind: RunnerKind, precision: Precision, progress: Progress
) -> None:
    for path in files.other_files:
        shutil.copyfile(path, out / path.name)
    tokenizer = load_tokenizer(files.folder)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(str(out / TOKENIZER), pretty=False)
    config = {**files.config, **(files.config.get("text_config") or {})}
    vocab_size = int(config.get("vocab_size") or tokenizer.get_vocab_size())
    quality: Quality | None = None
    if kind == "torch":
        from sagetext.engine.torch.prepare import prepare_torch

        progress("Copying the weights")
        prepare_torch(files, out, precision=precision)
    else:
        from sagetext.engine.tuned.prepare import prepare_tuned

        quality = prepare_tuned(files, tokenizer, out, precision, progress)
    eos_ids = _token_ids("eos_token_id", config, files.folder, vocab_size)
    bos_ids = _token_ids("bos_token_id", config, files.folder, vocab_size) or eos_ids
    PreparedModel(
        folder=out,
        runner=kind,
        precision=precision,
        weights=fingerprint(files),
        vocab_size=vocab_size,
        eos_ids=eos_ids,
        bos_id=bos_ids[0] if bos_ids else None,
        dialogue=files.dialogue,
        quality=quality,
    ).save()
    _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc would keep it, at about the model's size, in a process that goes on to serve."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _token_ids(key: str, config: dict[str, Any], folder: Path, vocab_size: int) -> tuple[int, ...]:
    """As in transformers, generation_config.json wins over config.json."""
    value = read_json(folder / "generation_config.json").get(key, config.get(key))
    ids = value if isinstance(value, list) else [value]
    return tuple(token for token in ids if isinstance(token, int) and 0 <= token < vocab_size)
