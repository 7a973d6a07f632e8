"""An encoder, whole: its tokenizer, its layers, and what makes a result of their output."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from sagetext.contract.errors import SagetextError
from sagetext.contract.tasks import RERANK, Task
from sagetext.engine.encoder.calibration import lowest_cosine, observe, sample_texts
from sagetext.engine.encoder.families import Checkpoint, first_position
from sagetext.engine.encoder.inputs import Encoded, slices
from sagetext.engine.encoder.pooling import LaterSteps, pool
from sagetext.engine.encoder.reading import Reader
from sagetext.engine.encoder.tuned import Statistics, TunedBody
from sagetext.engine.kernels.library import load_library
from sagetext.engine.kernels.program import Threads
from sagetext.engine.requests import EngineOptions
from sagetext.engine.resources import thread_count
from sagetext.engine.runner import Floats
from sagetext.host.extras import require_extra
from sagetext.models.families import needs_torch
from sagetext.models.folder import ModelFiles
from sagetext.models.layout import read_json
from sagetext.models.steps import Steps
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.memory import ENCODER_TOKENS


@dataclass(frozen=True)
class Calibration:
    statistics: Statistics
    # The lowest between a rounded and an exact vector, on text that gave no statistics.
    cosine: float


def runs_on_kernels(files: ModelFiles, task: Task, options: EngineOptions) -> bool:
    return options.device == "cpu" and not needs_torch(files.config, task.name)


class Encoder:
    """One thread at a time may run it. With `statistics`, the kernels' products have 8 bits."""

    def __init__(
        self,
        files: ModelFiles,
        task: Task,
        options: EngineOptions,
        statistics: Statistics | None = None,
    ) -> None:
        steps = self.steps = files.steps or Steps()
        self.reader = Reader(files, _max_tokens(files, steps, options))
        self._check_reader(files)
        self._task = task
        self._threads: Threads | None = None
        self._modes, later = steps.pooling or ("cls",), steps.later
        self.body: Callable[[Sequence[Encoded]], list[Floats]]
        if runs_on_kernels(files, task, options):
            checkpoint = Checkpoint(files)
            later = later if steps.pooling else checkpoint.head()
            self._threads = Threads(load_library(), thread_count(options), spin=options.spin)
            self.body = TunedBody(checkpoint, self._threads, self.reader.max_tokens, statistics)
        else:
            require_extra("torch", f"A {files.config['model_type']} model")
            from sagetext.engine.encoder.on_torch import TorchBody

            self.body = TorchBody(files, options, head=not steps.pooling)
        self.slice_tokens = self.body.most_tokens
        self._later = LaterSteps(later)

    def run(self, inputs: Sequence[Encoded]) -> list[Floats]:
        """Each input's vector, or its logits."""
        return [self._later(vector) for vector in self.pooled(inputs)]

    def pooled(self, inputs: Sequence[Encoded]) -> list[Floats]:
        return [
            pool(self._modes, states, each.unpooled)
            for some in slices(inputs, self.slice_tokens)
            for each, states in zip(some, self.body(some), strict=True)
        ]

    def samples(self, name: str) -> list[Encoded]:
        reader, texts = self.reader, list(self.reader.ids(sample_texts(name)))
        if self._task is not RERANK:
            return [reader.joined(ids[: reader.room(1)]) for ids in texts]
        # Each paragraph's first words are its query, and the last query also meets others.
        half, most = len(texts) // 2, reader.room(2) // 2
        pairs = [*zip(texts[half:], texts, strict=False), *((texts[-1], ids) for ids in texts[:4])]
        return [reader.joined(query[:most], document[:most]) for query, document in pairs]

    def close(self) -> None:
        if self._threads:
            self._threads.close()

    def _check_reader(self, files: ModelFiles) -> None:
        rows = Dimensions(files.config).vocabulary
        if 0 < rows < self.reader.vocabulary:
            raise SagetextError(
                f"The tokenizer in {files.folder} has {self.reader.vocabulary:,} tokens, but the "
                f"model has only {rows:,} embedding rows. Use the tokenizer it was trained with."
            )
        if self.reader.room(2) < 2:
            raise SagetextError(
                f"A limit of {self.reader.max_tokens} tokens leaves no room beside the model's "
                "special tokens. Raise max_prompt_tokens."
            )


def calibrate(files: ModelFiles, task: Task, options: EngineOptions) -> Calibration:
    """For a model that runs on the kernels. Only one copy of its weights is held at a time."""
    with closing(Encoder(files, task, options)) as encoder:
        assert isinstance(encoder.body, TunedBody)
        statistics = observe(encoder.body, Dimensions(files.config), encoder.samples("calibration"))
        held_out = encoder.samples("held_out")
        exact = np.stack(encoder.pooled(held_out))
    del encoder
    with closing(Encoder(files, task, options, statistics)) as encoder:
        return Calibration(statistics, lowest_cosine(exact, np.stack(encoder.pooled(held_out))))


def _max_tokens(files: ModelFiles, steps: Steps, options: EngineOptions) -> int:
    stated = read_json(files.folder / "tokenizer_config.json").get("model_max_length")
    positions = Dimensions(files.config).context_length - first_position(files.config)
    limits = (steps.max_tokens or stated, positions, options.max_prompt_tokens, ENCODER_TOKENS)
    return int(min(limit for limit in limits if isinstance(limit, int | float) and limit > 0))
