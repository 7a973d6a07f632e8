"""The LoRA adapters that share a model's weights and its batch: preparing one, and finding it."""

import itertools
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.engine.errors import EngineError, InvalidRequestError
from sagetext.engine.limits import ModelInfo
from sagetext.engine.prepared import FIRST_HOSTING_FORMAT, PreparedModel
from sagetext.engine.prepared_adapter import PreparedAdapter, outline, write_adapter
from sagetext.engine.requests import Precision
from sagetext.engine.runner import Runner
from sagetext.host.atomic import write_atomically
from sagetext.host.extras import require_extra
from sagetext.models.config import read_config
from sagetext.models.families import Config
from sagetext.models.lora.adapter import read_adapter
from sagetext.models.lora.updates import adapter_digest, batched_fingerprint
from sagetext.sizing.adapters import (
    check_finite,
    check_sizes,
    fitting_updates,
    merged_host_message,
    projections,
)


def prepare_adapter(
    adapter_folder: Path, base_config: Config, out: Path, *, precision: Precision
) -> PreparedAdapter:
    """Checks a peft folder against the base's config, and never reads the base's weights.

    `out` must be missing or empty. If this fails, it is left as it was.
    """
    adapter = read_adapter(adapter_folder, generates=True)
    updates = fitting_updates(adapter, base_config)
    if not projections(base_config):
        require_extra("torch", f"An adapter of a {base_config.get('model_type')} model")
        from sagetext.engine.torch.adapters import layer_sizes

        check_sizes(adapter, updates, layer_sizes(base_config))
    check_finite(adapter, updates)
    digest, rounds = adapter_digest(adapter), precision != "exact"
    write_atomically(
        out, lambda work: write_adapter(updates, base_config, work, digest=digest, rounds=rounds)
    )
    return PreparedAdapter.describe(out)


@dataclass(eq=False)
class RunningAdapter:
    prepared: PreparedAdapter
    # What the runner made of it, for `Piece.adapter`. None until its first request.
    weights: Any = None
    loading: threading.Lock = field(default_factory=threading.Lock)
    # It is never used again. So two adapters share no cached prefix, even if they are copies of
    # one file, which the time saved would give away.
    cache_key: int = field(default_factory=itertools.count().__next__)


class Adapters:
    """Any thread may call it. Only an adapter's first request reads its weights."""

    def __init__(self, runner: Runner, info: ModelInfo) -> None:
        self._runner, self._info = runner, info
        self._by_name: dict[str, RunningAdapter] = {}
        self._host: tuple[PreparedModel, str] | None = None

    def add(self, name: str, folder: Path) -> str:
        prepared = PreparedAdapter.describe(folder)
        self._check(name, prepared)
        self._by_name[name] = RunningAdapter(prepared)
        return batched_fingerprint(self._info.weights, prepared.digest)

    def loaded(self, name: str) -> RunningAdapter:
        if (adapter := self._by_name.get(name)) is None:
            raise InvalidRequestError(f"This model has no adapter named {name!r}.")
        with adapter.loading:
            try:
                if adapter.weights is None:
                    adapter.weights = self._runner.take_adapter(adapter.prepared.load())
            except SagetextError as error:
                raise EngineError(str(error)) from error
        return adapter

    def _check(self, name: str, adapter: PreparedAdapter) -> None:
        folder = self._info.folder
        self._host = self._host or (PreparedModel.describe(folder), outline(read_config(folder)))
        host, its_outline = self._host
        if host.format < FIRST_HOSTING_FORMAT:
            raise SagetextError(
                f"{folder} was prepared by an earlier version of sagetext, so it cannot take the "
                f"adapter {name}. Prepare the model again with `sagetext prepare`."
            )
        if host.merged:
            raise SagetextError(merged_host_message(name))
        if adapter.base != its_outline:
            raise SagetextError(
                f"The adapter {name} was prepared for {adapter.base}, but this model is "
                f"{its_outline}. Put it on an endpoint of its own base."
            )
        if adapter.rounded and host.precision == "exact":
            raise SagetextError(
                f"The adapter {name} was rounded to 16 bits, and this model is served under "
                'precision = "exact". Prepare the adapter again with that precision.'
            )
