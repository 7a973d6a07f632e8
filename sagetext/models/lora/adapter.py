"""Reads a PEFT adapter's folder, refuses what cannot be merged, and finds its base model."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.models import layout
from sagetext.models.formats.checkpoint import read_tensors
from sagetext.models.sources.address import FolderSource, HubSource, ModelSource, parse_hub_id

MERGE_YOURSELF = (
    "Merge it with peft instead, and save the tokenizer beside it: "
    "model.merge_and_unload().save_pretrained(NEW_FOLDER)"
)

# Options that the merge implements, or that do not change the trained model's outputs. Any other
# that is turned on is refused, so that a variant newer than this list is never merged wrongly.
_KNOWN_OPTIONS = frozenset(
    """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core merge_weights
    modules_to_save modules_to_tie peft_type peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules target_modules_to_tie task_type trainable_token_indices use_dora
    use_rslora
    """.split()  # noqa: SIM905
)
# Other initialisations, such as PiSSA, also change the base's weights, and do not save the change.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
# The methods and options that are not a change of weights, so that peft cannot merge them either.
_UNMERGEABLE = re.compile(r"PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE|XLORA|POLY|alora|arrow")
# From a Trainer's `output_dir/checkpoint-N` up to the folder in which the training was started.
_ANCESTORS_SEARCHED = 4


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    weights: Path
    # Its config, and any tokenizer and generation_config.json of its own.
    other_files: tuple[Path, ...]

    def scale(self, module: str, rank: int) -> float:
        return self._alpha(module) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def small_files(self, base_files: Iterable[Path]) -> dict[str, Path]:
        """By name. Its own files win, and its own tokenizer replaces all of its base's."""
        own_vocabulary = any(path.name in layout.VOCABULARY_NAMES for path in self.other_files)
        replaced = layout.TOKENIZER_FILES if own_vocabulary else ()
        paths = (*(path for path in base_files if path.name not in replaced), *self.other_files)
        return {path.name: path for path in paths if path.name in layout.SMALL_FILES}

    def incomplete_error(self, module: str) -> SagetextError:
        return SagetextError(
            f"{self.weights} does not hold the tensors that {layout.ADAPTER_CONFIG} calls for in "
            f"{module}. Save the adapter again."
        )

    def _alpha(self, module: str) -> float:
        for pattern, alpha in (self.config.get("alpha_pattern") or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return float(alpha)
        return float(self.config.get("lora_alpha", 8))


def read_adapter(folder: Path, *, generates: bool) -> Adapter:
    config = layout.read_json(folder / layout.ADAPTER_CONFIG)
    _check_method(folder, config, generates)
    _check_values(folder / layout.ADAPTER_CONFIG, config)
    name = next((name for name in layout.ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    if name is None:
        raise SagetextError(
            f"{folder} has {layout.ADAPTER_CONFIG} but no {layout.ADAPTER_WEIGHTS[0]}. "
            "Write it with model.save_pretrained(FOLDER)."
        )
    if not read_tensors([folder / name]):
        raise SagetextError(f"{folder / name} holds no weights. Save the adapter again.")
    small = (folder / one for one in (layout.ADAPTER_CONFIG, *layout.SMALL_FILES))
    others = tuple(path for path in small if path.is_file() and path.name != layout.CONFIG)
    return Adapter(folder, config, folder / name, others)


def named_base(config: dict[str, Any], source: ModelSource) -> ModelSource:
    """The base model of the adapter at `source`, whose adapter_config.json is `config`."""
    if source.base:
        return source.base
    name = config.get("base_model_name_or_path")
    if isinstance(name, str) and name:
        # Only an adapter on this machine may name a folder on it.
        path = getattr(source, "path", None)
        for start in [path, *path.parents][:_ANCESTORS_SEARCHED] if path else []:
            if (start / name / layout.CONFIG).is_file():
                return FolderSource((start / name).resolve())
        if hub := parse_hub_id(name):
            return _at_revision(hub, config.get("revision"))
    named = f"the base model {name!r}, which is not here" if name else "no base model"
    raise SagetextError(
        f"The adapter {source} names {named}. Set base_model to the Hub id or the folder of the "
        "model that it was trained on."
    )


def _at_revision(hub: HubSource, revision: object) -> HubSource:
    return replace(hub, revision=revision) if isinstance(revision, str) and revision else hub


def _check_method(folder: Path, config: dict[str, Any], generates: bool) -> None:
    if not config.get("peft_type"):
        raise SagetextError(
            f"{folder / layout.ADAPTER_CONFIG} has no peft_type. Save the adapter again with peft."
        )
    unknown = sorted(key for key, value in config.items() if value and key not in _KNOWN_OPTIONS)
    initialisation = config.get("init_lora_weights", True)
    if config["peft_type"] != "LORA":
        kind = f"peft_type = {config['peft_type']}"
    elif unknown:
        kind = unknown[0]
    elif initialisation not in _PLAIN_INITIALISATIONS:
        kind = f"init_lora_weights = {initialisation!r}"
    elif config.get("task_type") not in _TASKS:
        kind = f"task_type = {config['task_type']}"
    elif not generates:
        raise SagetextError(f"{folder} holds an adapter that generates. Remove the task setting.")
    else:
        return
    fix = "Load it with peft in your own Python, named by the handler setting."
    raise SagetextError(
        f"{folder} holds a PEFT adapter with {kind}, which sagetext does not merge. "
        f"{fix if _UNMERGEABLE.search(kind) else MERGE_YOURSELF}"
    )


def _check_values(path: Path, config: dict[str, Any]) -> None:
    patterns = config.get("alpha_pattern") or {}
    try:
        for pattern, alpha in {"": config.get("lora_alpha", 8), **patterns}.items():
            re.compile(pattern)
            float(alpha)
    except (TypeError, ValueError, re.error):
        raise SagetextError(
            f"{path}: lora_alpha must be a number, and alpha_pattern must map patterns to numbers."
        ) from None
