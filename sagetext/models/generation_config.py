"""The defaults for generation that a model was saved with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sagetext.contract.request.defaults import DEFAULTS
from sagetext.contract.request.values import BadValueError
from sagetext.models.layout import CONFIG, read_json

GENERATION_CONFIG = "generation_config.json"
# transformers' options that change the text and that we lack, with the values that turn them off.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty")),
    **dict.fromkeys(("force_words_ids", "max_time", "sequence_bias", "top_h")),
    "watermarking_config": None,
}
# Old versions of transformers wrote these into every config.json, whether or not anyone chose them.
_WRITTEN_UNASKED = {
    "do_sample": False,
    "max_length": 20,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
}


class Notes(NamedTuple):
    """What to tell a user of the saved defaults."""

    applied: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class SavedDefaults:
    file: str
    # By transformers' names.
    applied: Mapping[str, Any]
    # The ones that we lack, or whose values are out of range.
    unapplied: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "SavedDefaults":
        return cls.of(lambda name: read_json(folder / name) if (folder / name).is_file() else None)

    @classmethod
    def of(cls, read_file: Callable[[str], Mapping[str, Any] | None]) -> "SavedDefaults":
        """`read_file` gives the object in one of the model's JSON files, where it exists."""
        file, stated = GENERATION_CONFIG, read_file(GENERATION_CONFIG)
        # As in transformers, config.json counts only where there is no generation_config.json.
        if stated is None:
            file, stated = CONFIG, read_file(CONFIG) or {}
        unasked = _WRITTEN_UNASKED if file == CONFIG else {}
        applied, unapplied = {}, {}
        for name, value in stated.items():
            if value is None or value == unasked.get(name):
                continue
            if name in DEFAULTS.fields:
                try:
                    applied[name] = DEFAULTS.fields[name].type.read(value)
                except BadValueError:
                    unapplied[name] = value
            elif name in _NOT_IMPLEMENTED and value not in (_NOT_IMPLEMENTED[name], []):
                unapplied[name] = value
        return cls(file, applied, unapplied)

    def notes(self, configured: Mapping[str, Any], other_backend: str | None = None) -> "Notes":
        """`configured` is the `[generation]` table. `other_backend` does not run our engine."""
        left = {name: value for name, value in self.applied.items() if name not in configured}
        if other_backend and left:
            return Notes(
                None,
                f"The {other_backend} backend takes no defaults from the model's {self.file}, "
                f"which has {_listed({**left, **self.unapplied})}. Use the sagetext backend, or "
                "state them under [generation].",
            )
        warning = (
            f"sagetext cannot apply {_listed(self.unapplied)} from the model's {self.file}, so "
            "answers may differ from those of transformers."
        )
        applied = f"Defaults from the model's {self.file}: {_listed(left)}."
        return Notes(applied if left else None, warning if self.unapplied else None)


def _listed(values: Mapping[str, Any]) -> str:
    shown = {name: ascii(value) for name, value in values.items()}
    return ", ".join(
        f"{name} = {text}" if len(text) <= 40 else name for name, text in shown.items()
    )
