"""Turns a request's fields, and the defaults beneath them, into a request for the engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sagetext.contract.request.defaults import sampling_of, with_defaults
from sagetext.contract.request.form import Options, refusal
from sagetext.contract.request.forms import OUTPUT_FORMAT
from sagetext.contract.request.output_format import OutputFormat
from sagetext.engine.requests import GenerationRequest
from sagetext.server.generating.text_model import TextModel

# The room that a trimmed conversation leaves for a reply of no stated length.
_OPEN_ENDED_RESERVE = 256


class Planner:
    """A length that was asked for never gives way to the model's limits, and a default does.

    The route's own default shrinks to fit after a long prompt only with `default_shrinks`. A
    route with no default is open-ended: its reply runs until the model, the context or the
    deadline ends it.
    """

    def __init__(
        self,
        model: TextModel,
        asked: Options,
        route_defaults: Mapping[str, Any],
        *,
        constrained: bool = False,
        default_shrinks: bool = False,
    ) -> None:
        self.model = model
        self.asked = asked
        self.output_format: OutputFormat | None = asked.get(OUTPUT_FORMAT)
        self._route_length: int | None = route_defaults.get("max_new_tokens")
        stated = {*model.saved_defaults, *model.configured_defaults}
        self._default_shrinks = (
            default_shrinks
            or self._route_length is None
            or bool(stated & {"max_new_tokens", "max_length"})
        )
        self._length_field = asked.spellings["max_new_tokens"]
        self._values = with_defaults(
            asked,
            route=route_defaults,
            saved=model.saved_defaults,
            configured=model.configured_defaults,
            constrained=constrained,
        )
        model.check_length(asked.get("max_new_tokens", 0), self._length_field)
        model.check_ids(list(self._values["logit_bias"]), "logit_bias")

    @property
    def prompt_room(self) -> int:
        """The tokens that a prompt may keep, where it is cut to leave room for the reply."""
        return self.model.prompt_room(self.asked.get("max_new_tokens", self._reserved))

    @property
    def _reserved(self) -> int:
        info = self.model.info
        default = self._values["max_new_tokens"] or self._route_length or _OPEN_ENDED_RESERVE
        return int(min(default, info.max_new_tokens, info.context_length // 2))

    def continuing(self, prompt_ids: tuple[int, ...], field: str) -> GenerationRequest:
        return self.completed(GenerationRequest(prompt_ids, 0), field)

    def completed(self, prompt: GenerationRequest, field: str) -> GenerationRequest:
        """`prompt` has the tokens and a dialogue layout's endings. `field` is its source."""
        values, size = self._values, len(prompt.prompt_ids)
        length = self._length(size)
        self.model.check_fits(size, length, field, self._length_field)
        if self.asked.get("min_new_tokens", 0) > length:
            shortest = self.asked.spellings["min_new_tokens"]
            raise refusal(shortest, f"is above `{self._length_field}`, {length}. Lower it")
        fewest = values["min_new_tokens"] or values["min_length"] - self._counted(size)
        sampling = sampling_of(values)
        if sampling.top_k >= self.model.info.vocab_size:
            sampling = replace(sampling, top_k=0)
        return replace(
            prompt,
            max_new_tokens=length,
            min_new_tokens=min(max(fewest, 0), length),
            open_ended=self._route_length is None and "max_new_tokens" not in self.asked,
            sampling=sampling,
            sequences=values["num_return_sequences"],
            stop_strings=(*prompt.stop_strings, *values["stop_strings"]),
            ignore_eos=values["ignore_eos"],
            skip_special_tokens=values["skip_special_tokens"] and prompt.skip_special_tokens,
        )

    def _length(self, prompt: int) -> int:
        if "max_new_tokens" in self.asked:
            return int(self.asked["max_new_tokens"])
        if not self._default_shrinks:
            return self._reserved
        default = self._values["max_new_tokens"]
        if default is None and self._values["max_length"] is not None:
            # transformers refuses a prompt that is already past `max_length`.
            left = self._values["max_length"] - self._counted(prompt)
            default = left if left > 0 else self._route_length
        room = max(self.model.reply_room(prompt), 1)
        return int(min(default or room, room))

    def _counted(self, prompt: int) -> int:
        """What `max_length` counts besides the new tokens: the prompt, or a decoder's first one."""
        return 1 if self.model.info.encoder_decoder else prompt
