"""Merges a LoRA adapter into its base model, one tensor at a time and without torch.

The result computes what the unmerged peft model does. That is not always what peft's own merge
gives: where an adapter changes only one of two tied matrices, they are untied here.
"""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sagetext.contract.errors import SagetextError
from sagetext.models import layout
from sagetext.models.families import WITH_VISION, is_encoder_decoder
from sagetext.models.folder import ModelFiles
from sagetext.models.formats.checkpoint import (
    EMBEDDING,
    bare_name,
    not_a_number_error,
    read_tensors,
)
from sagetext.models.formats.tensors import StoredTensor
from sagetext.models.formats.weights import read_floats, read_stored
from sagetext.models.formats.writing import PlannedTensor, write_safetensors
from sagetext.models.lora.adapter import MERGE_YOURSELF, Adapter
from sagetext.models.lora.updates import VISION, Update

_HEAD = "lm_head.weight"
_BART_BIAS = "final_logits_bias"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?:\.token_adapter)?(?P<wrapped>\.base_layer|\.original_module|\.modules_to_save)?\."
    r"(?P<part>lora_\w+(?:\.weight|\.bias)?|\w+)"
)
_ADDED = ("lora_", "trainable_tokens")
_LORA_PARTS = {
    "lora_A.weight": "down",
    "lora_embedding_A": "down",
    "lora_B.weight": "up",
    "lora_embedding_B": "up",
    "lora_B.bias": "shift",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "trainable_tokens_delta": "rows",
}
# These store a linear layer as [in, out]. peft goes by the layer too, whatever fan_in_fan_out says.
_CONV1D_MODELS = ("gpt2", "openai-gpt")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_BLOCK_ELEMENTS = 1 << 22


class _Entry(NamedTuple):
    """One of the adapter's tensors."""

    module: str
    part: str
    tensor: StoredTensor
    # peft trains a copy of each of `modules_to_save`, which a tied matrix does not follow.
    is_copy: bool


@dataclass
class _Change:
    """How one tensor of the result is made."""

    start: StoredTensor
    # The module's full name in the adapter, which patterns are matched against.
    module: str = ""
    # The adapter's tensors for it: LoRA's `down` and `up`, DoRA's `magnitude`, the `rows` of
    # trainable tokens, and the `shift` of a bias.
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    # Whether the tensor is stored as [in, out].
    transposed: bool = False


@dataclass(frozen=True)
class LowRankUpdate(Update):
    """A merged matrix is `base + scale * up @ down`, or the transpose of that update."""

    base: StoredTensor


def low_rank_updates(files: ModelFiles) -> dict[str, LowRankUpdate]:
    """By name, the matrices of a merged model that are plain LoRA on a 16-bit base."""
    return _Merger(files.adapter, files.base).low_rank() if files.adapter and files.base else {}


def merge(adapter: Adapter, base: ModelFiles, out: Path) -> None:
    """Writes a whole model into the empty folder `out`."""
    merger = _Merger(adapter, base)
    write_safetensors(out / "model.safetensors", merger.tensors(), "Merging the adapter")
    for name, path in adapter.small_files(base.other_files).items():
        shutil.copyfile(path, out / name)
    (out / layout.CONFIG).write_text(json.dumps(merger.config(), indent=2), encoding="utf-8")


class _Merger:
    def __init__(self, adapter: Adapter, base: ModelFiles) -> None:
        self._adapter, self._base = adapter, base
        stored = read_tensors(base.weights)
        self._saved_names = {bare_name(name): name for name in stored}
        self._changes = {bare_name(name): _Change(tensor) for name, tensor in stored.items()}
        self._embedding = next((name for name in self._changes if EMBEDDING.search(name)), _HEAD)
        self._tied = self._tied_names()
        entries = [self._parse(key, one) for key, one in read_tensors([adapter.weights]).items()]
        if base.config["model_type"] in WITH_VISION:
            entries = [entry for entry in entries if not VISION.search(entry.module)]
        # Whole tensors come first, since a resized embedding is what its LoRA is added to.
        for entry in sorted(entries, key=lambda one: (one.part.startswith(_ADDED), one.is_copy)):
            self._apply(*entry)
        for name, change in self._changes.items():
            self._check(name, change)
        self._untied = self._settle_ties()

    def tensors(self) -> dict[str, PlannedTensor]:
        return {
            self._saved_names.get(name, name): self._plan(name, change)
            for name, change in self._changes.items()
        }

    def low_rank(self) -> dict[str, LowRankUpdate]:
        return {
            name: LowRankUpdate(
                down, up, self._adapter.scale(change.module, down.shape[0]), change.start
            )
            for name, change in self._changes.items()
            if change.parts.keys() == {"down", "up"}
            and change.start.dtype in ("bfloat16", "float16")
            and name not in (_HEAD, self._embedding)
            for down, up in [(change.parts["down"], change.parts["up"])]
        }

    def config(self) -> dict[str, Any]:
        changed: dict[str, Any] = {"tie_word_embeddings": False} if self._untied else {}
        if self._embedding in self._changes:
            changed["vocab_size"] = self._changes[self._embedding].start.shape[0]
        config = self._base.config | changed
        if config.get("text_config"):
            config["text_config"] = config["text_config"] | changed
        return config

    def _tied_names(self) -> list[str]:
        """The names of the one matrix that the embeddings, and perhaps the head, share."""
        if self._embedding == _HEAD:
            return []
        shared, head = self._changes[self._embedding].start, self._changes.get(_HEAD)
        names = [self._embedding]
        if is_encoder_decoder(self._base.config):
            names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
        if self._base.config.get("tie_word_embeddings") is not False and (
            head is None or np.array_equal(read_stored(head.start), read_stored(shared))
        ):
            names.append(_HEAD)
        for name in names:
            self._changes[name] = _Change(shared)
        return names

    def _parse(self, key: str, tensor: StoredTensor) -> _Entry:
        if (parsed := _KEY.fullmatch(key)) is None:
            raise self._mismatch(f"it has no place for {key}")
        copied = tuple(self._adapter.config.get("modules_to_save") or ())
        is_copy = parsed["module"].endswith(copied) and parsed["wrapped"] != ".original_module"
        return _Entry(parsed["module"], parsed["part"], tensor, is_copy)

    def _apply(self, module: str, part: str, tensor: StoredTensor, is_copy: bool) -> None:
        role = _LORA_PARTS.get(part)
        parameter = {"shift": "bias", None: part}.get(role, "weight")
        name = bare_name(f"{module}.{parameter}")
        if (change := self._changes.get(name)) is None:
            raise self._mismatch(f"it has no {name}")
        shared = name in self._tied
        if role is None:
            skipped = 1 if shared or name == _HEAD else 0
            if tensor.shape[skipped:] != change.start.shape[skipped:]:
                raise self._mismatch(f"its {name} has another shape")
            for one in self._tied if shared and not is_copy else [name]:
                self._changes[one].start = tensor
            return
        for one in self._tied if shared and role == "rows" else [name]:
            self._changes[one].parts.setdefault(role, tensor)
            self._changes[one].module = self._changes[one].module or module
        change.transposed |= "embedding" in part or (
            self._base.config["model_type"] in _CONV1D_MODELS and module.endswith(_CONV1D_LAYERS)
        )

    def _check(self, name: str, change: _Change) -> None:
        down, up = change.parts.get("down"), change.parts.get("up")
        if not (down or up):
            return
        if not (down and up) or ("magnitude" in change.parts) != self._uses("use_dora"):
            raise self._adapter.incomplete_error(change.module)
        shape = change.start.shape[::-1] if change.transposed else change.start.shape
        if (up.shape[0], *down.shape[1:]) != shape or up.shape[1:] != down.shape[:1]:
            raise self._mismatch(f"its {name} has another shape")

    def _settle_ties(self) -> bool:
        """Drops the duplicates of a matrix that is still shared. Returns whether it is not."""
        kept = [self._changes[name] for name in self._tied]
        if all((one.start, one.parts) == (kept[0].start, kept[0].parts) for one in kept):
            for name in self._tied:
                if name not in self._saved_names:
                    del self._changes[name]
            return False
        if is_encoder_decoder(self._base.config):
            raise SagetextError(
                f"{self._adapter.folder} changes one of an encoder-decoder's tied embeddings, "
                "which a merged model cannot hold. Load it with peft in your own Python, named by "
                "the handler setting."
            )
        if len({one.start.shape for one in kept}) > 1:
            raise self._mismatch("the adapter resizes only one of its embeddings and its head")
        return True

    def _plan(self, name: str, change: _Change) -> PlannedTensor:
        start = change.start
        if name == _BART_BIAS:
            # Resizing BART's embeddings pads this with zeros, and peft does not save it.
            rows = self._changes[self._embedding].start.shape[0]
            padding = ((0, 0), (0, max(0, rows - start.shape[1])))
            return PlannedTensor(
                "float32", (1, rows), lambda: np.pad(read_floats(start), padding)[:, :rows]
            )
        if not change.parts:
            return PlannedTensor(start.dtype, start.shape, lambda: read_stored(start))
        # In half precision, much of a small update would be rounded away.
        return PlannedTensor("float32", start.shape, lambda: self._merged(name, change))

    def _merged(self, name: str, change: _Change) -> NDArray[np.float32]:
        weight = read_floats(change.start)
        parts = {role: read_floats(tensor) for role, tensor in change.parts.items()}
        if "rows" in parts:
            weight[self._token_indices(change.module)] = parts["rows"]
        if "shift" in parts:
            down = self._changes[name.removesuffix("bias") + "weight"].parts["down"]
            weight += parts["shift"] * self._adapter.scale(change.module, down.shape[0])
        if "down" in parts:
            matrix = weight.T if change.transposed else weight
            up = parts["up"] * np.float32(self._adapter.scale(change.module, len(parts["down"])))
            step = max(1, _BLOCK_ELEMENTS // matrix.shape[1])
            for rows in (slice(at, at + step) for at in range(0, len(matrix), step)):
                matrix[rows] += up[rows] @ parts["down"]
                if "magnitude" in parts:
                    norms = np.linalg.norm(matrix[rows].astype(np.float64), axis=1)
                    matrix[rows] *= (parts["magnitude"][rows] / norms)[:, None]
        if np.isnan(weight.max(initial=0)):
            raise not_a_number_error(self._adapter.folder, name)
        return weight

    def _token_indices(self, module: str) -> list[int]:
        indices = self._adapter.config["trainable_token_indices"]
        if isinstance(indices, list):
            return indices
        named = (ids for layer, ids in indices.items() if module.endswith(layer))
        return list(next(named, next(iter(indices.values()))))

    def _uses(self, option: str) -> bool:
        return bool(self._adapter.config.get(option))

    def _mismatch(self, reason: str) -> SagetextError:
        return SagetextError(
            f"The adapter {self._adapter.folder} does not fit its base model: {reason}. Set "
            f"base_model to the model that it was trained on. If this is that model: "
            f"{MERGE_YOURSELF}"
        )
