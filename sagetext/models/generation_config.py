"""The defaults for generation that a model was saved with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sagetext.contract.errors import SagetextError
from sagetext.contract.request.defaults import DEFAULTS
from sagetext.contract.request.table import takes
from sagetext.contract.request.values import BadValueError
from sagetext.models.layout import CONFIG, read_json

GENERATION_CONFIG = "generation_config.json"
# transformers' options that change the text and that we lack, with the values that turn them off.
NOT_IMPLEMENTED: dict[str, Any] = {
    "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty")),
    **dict.fromkeys(("force_words_ids", "max_time", "sequence_bias", "top_h")),
    **dict.fromkeys(("assistant_ensemble_weight", "watermarking_config")),
}
_SHAPE_A_SAMPLE = (
    *("epsilon_cutoff", "eta_cutoff", "top_h"),
    *(name for name, field in DEFAULTS.fields.items() if field.implies_sampling),
)
_SHAPE_A_SEARCH = ("length_penalty", "early_stopping", "renormalize_logits", "num_beam_groups")
# Without these, a text is still one that the model writes at home, or the start of one.
_PREFERENCES = ("do_sample", "max_length", "max_new_tokens", *_SHAPE_A_SAMPLE)
# Old versions of transformers wrote these into every config.json, whether or not anyone chose them.
_WRITTEN_UNASKED = {
    "do_sample": False,
    "early_stopping": False,
    "length_penalty": 1,
    "max_length": 20,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
}
_TOKEN_DEFAULTS = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
_TURN_OFF = "set saved_defaults = false and state the defaults that you want under [generation]"


class Notes(NamedTuple):
    """What to tell a user of the saved defaults."""

    applied: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class SavedDefaults:
    file: str
    # By transformers' names.
    applied: Mapping[str, Any]
    # The ones that change the model's text, and that we lack or whose values are out of range.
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
            file, stated = CONFIG, _stated_in_config(read_file(CONFIG) or {})
        applied, unapplied = {}, {}
        for name, value in stated.items():
            if value is None:
                continue
            if name in DEFAULTS.fields:
                try:
                    applied[name] = DEFAULTS.fields[name].type.read(value)
                except BadValueError:
                    unapplied[name] = value
            elif name in NOT_IMPLEMENTED and value not in (NOT_IMPLEMENTED[name], [], {}):
                unapplied[name] = value
        idle = _idle_options(applied)
        return cls(file, applied, {k: v for k, v in unapplied.items() if k not in idle})

    def check(self, vocab_size: int | None = None) -> None:
        """Refuses a model that would not answer as it does in transformers."""
        if self.unapplied:
            raise SagetextError(
                f"The model's {self.file} has {_listed(self.unapplied)}, which sagetext cannot "
                "apply, so its texts would differ from transformers'. To serve it without that, "
                f"remove it from the file, or {_TURN_OFF}."
            )
        if vocab_size:
            fix = "Correct it, or set saved_defaults = false"
            check_token_ids(self.applied, vocab_size, f"the model's {self.file}", fix)

    def notes(self, configured: Mapping[str, Any], other_backend: str | None = None) -> "Notes":
        """Raises as `check` does.

        `configured` is the `[generation]` table. `other_backend` does not run our engine.
        """
        self.check()
        left = {name: value for name, value in self.applied.items() if name not in configured}
        if other_backend == "vllm":
            self.check_taken_by(other_backend)
            left = {name: value for name, value in left.items() if takes(other_backend, name)}
        elif other_backend:
            return self._notes_without_engine(left, other_backend)
        return Notes(f"Defaults from the model's {self.file}: {_listed(left)}." if left else None)

    def check_taken_by(self, backend: str) -> None:
        """Refuses a model whose text depends on an option that this backend's server lacks."""
        in_effect = self._in_effect(self.applied)
        lacking = {name: value for name, value in in_effect.items() if not takes(backend, name)}
        if lacking:
            raise SagetextError(
                f"The model's {self.file} has {_listed(lacking)}, which the {backend} backend "
                "cannot apply, so its texts would differ from transformers'. Use the sagetext "
                f"backend, or {_TURN_OFF}."
            )

    def _in_effect(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Those that change the text."""
        idle = _idle_options(self.applied)
        return {
            name: value
            for name, value in defaults.items()
            if name not in idle and value != DEFAULTS.fields[name].neutral
        }

    def _notes_without_engine(self, left: Mapping[str, Any], backend: str) -> "Notes":
        lost = self._in_effect(left)
        loss = f"The {backend} backend takes no defaults from the model's {self.file}, which has"
        if needed := {name: value for name, value in lost.items() if name not in _PREFERENCES}:
            statable = all(takes(backend, name) for name in needed)
            fix = "state that under [generation]" if statable else _TURN_OFF
            raise SagetextError(
                f"{loss} {_listed(needed)}, so its texts would differ from transformers'. Use the "
                f"sagetext backend, or {fix}."
            )
        lost = {name: value for name, value in lost.items() if takes(backend, name)}
        fix = "Use the sagetext backend, or state them under [generation]."
        return Notes(warning=f"{loss} {_listed(lost)}. {fix}" if lost else None)


def check_token_ids(defaults: Mapping[str, Any], vocab_size: int, place: str, fix: str) -> None:
    """Every request would fail with such a default."""
    for name in defaults.keys() & _TOKEN_DEFAULTS:
        if (highest := _highest_id(defaults[name])) >= vocab_size:
            raise SagetextError(
                f"{name} in {place} holds the id {highest}, and this model's last is "
                f"{vocab_size - 1}. {fix}."
            )


def _stated_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers reads an old config.json, in which a decoder may have a part of its own."""
    parts = (config.get(name) for name in ("decoder", "generator", "text_config"))
    inner = next((part for part in parts if part and isinstance(part, dict)), {})
    stated = inner | {name: value for name, value in config.items() if value is not None}
    if stated.get("force_bos_token_to_be_generated"):
        stated["forced_bos_token_id"] = stated.get("bos_token_id")
    return {name: value for name, value in stated.items() if value != _WRITTEN_UNASKED.get(name)}


def _idle_options(applied: Mapping[str, Any]) -> set[str]:
    """The options that transformers does not use in the way of decoding that was saved."""
    samples, searches = applied.get("do_sample"), applied.get("num_beams", 1) > 1
    contrasts = not samples and not searches and applied.get("top_k") not in (0, 1)
    return {
        *(() if samples else _SHAPE_A_SAMPLE),
        *(("dola_layers",) if searches else _SHAPE_A_SEARCH),
        *(() if contrasts else ("penalty_alpha",)),
    }


def _highest_id(ids: Any) -> int:
    return ids if isinstance(ids, int) else max(map(_highest_id, ids), default=0)


def _listed(values: Mapping[str, Any]) -> str:
    shown = {name: ascii(value) for name, value in values.items()}
    return ", ".join(
        f"{name} = {text}" if len(text) <= 40 else name for name, text in shown.items()
    )
