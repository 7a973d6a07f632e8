"""A host's engine as one of its adapters sees it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sagetext.contract.errors import SagetextError
from sagetext.engine.job import Job, Listener
from sagetext.engine.requests import GenerationRequest
from sagetext.models.checksums import find_damage
from sagetext.models.config import token_ids
from sagetext.models.generation_config import GENERATION_CONFIG
from sagetext.models.layout import read_json
from sagetext.server.guests import ADAPTER_FOLDER
from sagetext.server.options import ServerOptions

if TYPE_CHECKING:
    from sagetext.engine.engine import Engine


class AdaptedEngine:
    """The tokenizer, the grammars and the batch are the host's. Its `info` is its own."""

    def __init__(self, host: "Engine", folder: Path, options: ServerOptions) -> None:
        if damage := find_damage(folder):
            raise SagetextError(
                f"{folder} cannot be loaded: {damage}. Prepare it again with `sagetext prepare`."
            )
        weights = host.add_adapter(options.name, folder / ADAPTER_FOLDER)
        self._host, self._name = host, options.name
        self.has_run = False
        self.tokenizer, self.compile = host.tokenizer, host.compile
        shared, limits = host.info, options.engine
        most_prompt, most_new = shared.max_prompt_tokens, shared.max_new_tokens
        ends = read_json(folder / GENERATION_CONFIG).get("eos_token_id", list(shared.eos_ids))
        self.info = replace(
            shared,
            folder=folder,
            weights=weights,
            eos_ids=frozenset(token_ids(ends, shared.vocab_size)),
            max_prompt_tokens=min(limits.max_prompt_tokens or most_prompt, most_prompt),
            max_new_tokens=min(limits.max_new_tokens or most_new, most_new),
        )

    def submit(self, requests: Sequence[GenerationRequest], on_event: Listener) -> Job:
        job = self._host.submit([self._adapted(request) for request in requests], on_event)
        self.has_run = True
        return job

    def _adapted(self, request: GenerationRequest) -> GenerationRequest:
        if request.ignore_eos or self.info.eos_ids == self._host.info.eos_ids:
            return replace(request, adapter=self._name)
        # The engine knows only the host's end tokens, so this one's are given as stop tokens.
        endings = request.stop_ids | self.info.eos_ids
        return replace(request, adapter=self._name, stop_ids=endings, ignore_eos=True)
