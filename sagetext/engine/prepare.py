"""Turns a checkpoint into a prepared folder."""

import ctypes
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from sagetext.contract.errors import SagetextError
from sagetext.engine.prepared import (
    TOKENIZER,
    PreparedModel,
    Quality,
    RunnerKind,
)
from sagetext.engine.requests import Precision
from sagetext.host.atomic import write_atomically
from sagetext.host.code_digest import code_digest
from sagetext.host.paths import cache_folder
from sagetext.models.cache import cached_folder
from sagetext.models.checksums import seal
from sagetext.models.config import token_ids
from sagetext.models.families import why_torch
from sagetext.models.fingerprint import content_hash, fingerprint
from sagetext.models.folder import ModelFiles
from sagetext.models.formats.weights import Weights
from sagetext.models.gguf.facts import check_gguf_runs
from sagetext.models.layout import read_json
from sagetext.models.tokenizing.notes import tokenizer_notes
from sagetext.models.tokenizing.tokenizer import load_tokenizer

RunnerChoice = Literal["auto", "tuned", "torch"]
# Called with one line as each stage begins, and with what was measured.
Progress = Callable[[str], None]

_READING_MODULES = (
    *("config", "families", "tokenizing/*", "gguf/*"),
    *("formats/checkpoint", "formats/pickles", "formats/tensors", "formats/weights"),
)
_COMMON_CODE = ("engine/prepare*.py", *(f"models/{module}.py" for module in _READING_MODULES))
_TUNED_CODE = (
    "engine/tuned/**/*.py",
    "engine/tuned/samples/*",
    "engine/kernels/*.py",
    "sizing/adapters.py",
)
_TORCH_CODE = ("engine/torch/copying.py",)
_SERVING_CODE = (
    *(f"engine/tuned/{module}.py" for module in ("runner", "model", "drafts", "scores")),
    "engine/kernels/scans.py",
)


def prepare_cached(
    files: ModelFiles,
    *,
    precision: Precision,
    runner: RunnerChoice = "auto",
    progress: Progress | None = None,
) -> PreparedModel:
    """Prepares these files once for this user, however many processes ask."""
    precision = files.served_precision(precision)
    kind = _runner_kind(files, runner, precision)
    key = f"{content_hash(files)[:24]}-{kind}-{precision}-{_code_version(kind)}"
    folder = cached_folder(
        cache_folder() / "prepared" / key,
        lambda out: fill_prepared(files, out, precision=precision, runner=kind, progress=progress),
    )
    return PreparedModel.describe(folder)


def prepare_model(
    files: ModelFiles,
    out: Path,
    *,
    precision: Precision,
    runner: RunnerChoice = "auto",
    progress: Progress | None = None,
) -> PreparedModel:
    """`out` must be missing or empty. If this fails, it is left as it was."""

    def fill(work: Path) -> None:
        fill_prepared(files, work, precision=precision, runner=runner, progress=progress)
        seal(work)

    write_atomically(out, fill)
    return PreparedModel.describe(out)


def tuned_code_version() -> str:
    return code_digest([*_COMMON_CODE, *_TUNED_CODE], without=_SERVING_CODE)


def _code_version(kind: RunnerKind) -> str:
    """Changes with the code that decides the prepared bytes, and not with the code that serves."""
    return tuned_code_version() if kind == "tuned" else code_digest([*_COMMON_CODE, *_TORCH_CODE])


def _silent(line: str) -> None:
    pass


def _runner_kind(files: ModelFiles, choice: RunnerChoice, precision: Precision) -> RunnerKind:
    if files.gguf:
        check_gguf_runs(gpu=choice == "torch", own_engine=True)
    missing = why_torch(files.config)
    if missing and choice == "tuned":
        raise SagetextError(f"The tuned runner does not implement {missing}. Use the torch runner.")
    kind: RunnerKind = "torch" if missing or choice == "torch" else "tuned"
    if kind == "torch" and precision == "small":
        reason = f"It does not implement {missing}" if missing else "It does not run on a GPU"
        raise SagetextError(
            f'precision = "small" needs the tuned runner. {reason}. '
            'Set precision = "fast", which is 16-bit on a GPU, or "exact".'
        )
    return kind


def fill_prepared(
    files: ModelFiles,
    out: Path,
    *,
    precision: Precision,
    runner: RunnerChoice,
    progress: Progress | None,
) -> None:
    """Writes into an empty folder, which the caller then seals with checksums."""
    kind, progress = _runner_kind(files, runner, precision), progress or _silent
    precision = files.served_precision(precision)
    if files.gguf:
        progress(
            f"A GGUF file keeps its weights whatever the precision. This one runs as {precision}."
        )
    for path in files.other_files:
        shutil.copyfile(path, out / path.name)
    tokenizer = load_tokenizer(files.folder)
    (out / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
    config = {**files.config, **(files.config.get("text_config") or {})}
    vocab_size = int(config.get("vocab_size") or tokenizer.get_vocab_size())
    quality: Quality | None = None
    if kind == "torch":
        from sagetext.engine.torch.copying import prepare_torch

        progress("Copying the weights")
        prepare_torch(files, out, precision=precision)
    else:
        from sagetext.engine.tuned.adapted import unmerged_checkpoint
        from sagetext.engine.tuned.architecture import Checkpoint
        from sagetext.engine.tuned.converting import prepare_tuned
        from sagetext.engine.tuned.families import describe

        if files.gguf:
            from sagetext.engine.tuned.gguf_checkpoint import describe_gguf

            model = describe_gguf(files)
        elif precision == "exact":
            model = describe(files.config, unmerged_checkpoint(files, out))
        else:
            model = describe(files.config, Checkpoint(Weights(files)))
        quality = prepare_tuned(model, tokenizer, out, precision, progress)
    # As in transformers, generation_config.json wins over config.json.
    saved = config | read_json(files.folder / "generation_config.json")
    eos_ids = token_ids(saved.get("eos_token_id"), vocab_size)
    bos_ids = token_ids(saved.get("bos_token_id"), vocab_size) or eos_ids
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
        notes=tuple(tokenizer_notes(files.folder, tokenizer, files.config["model_type"])),
        merged=files.adapter is not None,
    ).save()
    _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc keeps freed memory, about the model's size, which a server would then never use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
