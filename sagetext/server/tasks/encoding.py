"""What the tasks that do not generate share: how their model is prepared, loaded and asked."""

import json
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sagetext.contract.errors import ApiError, SagetextError
from sagetext.contract.logs import log
from sagetext.host.atomic import link_or_copy
from sagetext.models.checksums import CHECKSUMS, find_damage
from sagetext.models.layout import read_json
from sagetext.server.options import ServerOptions
from sagetext.server.tasks.base import Predictor, Progress, ServedTask

if TYPE_CHECKING:
    from sagetext.engine.encoder.model import Encoder
    from sagetext.models.folder import ModelFiles

# A prepared folder is the checkpoint, and this file. A classifier from before it is `exact`.
RECORD = "sagetext-encoder.json"
_VERSION = 1
_FIX = "Prepare it again with `sagetext prepare`."


class EncoderPredictor(Predictor):
    def __init__(self, encoder: "Encoder") -> None:
        self._encoder, self._reader, self._steps = encoder, encoder.reader, encoder.steps
        self.max_tokens, self.slice_tokens = encoder.reader.max_tokens, encoder.slice_tokens

    def close(self) -> None:
        self._encoder.close()


class EncoderTask(ServedTask):
    def prepare(
        self, files: "ModelFiles", out: Path, options: ServerOptions, progress: Progress | None
    ) -> None:
        record = self._record(files, options, progress or (lambda line: None))
        for file in (*files.weights, *files.other_files):
            (place := out / files.name_of(file)).parent.mkdir(exist_ok=True)
            link_or_copy(file, place)
        (out / RECORD).write_text(json.dumps(record), encoding="utf-8")

    def prepare_cached(
        self, files: "ModelFiles", options: ServerOptions, progress: Progress
    ) -> Path:
        return files.root or files.folder

    def load(self, folder: Path, options: ServerOptions) -> Predictor:
        from sagetext.models.folder import check_folder

        if (folder / CHECKSUMS).exists() and (damage := find_damage(folder)):
            raise SagetextError(f"{folder} cannot be loaded: {damage}. {_FIX}")
        files = check_folder(folder, self.task.name)
        if not self.has_marked(folder):
            record = self._record(files, options, lambda line: log("preparing", note=line))
        else:
            record = read_json(folder / RECORD) or {"version": _VERSION}
        if record.get("version") != _VERSION:
            raise SagetextError(f"{folder} was prepared by a later version of sagetext. {_FIX}")
        return self._open(files, options, record.get("statistics"))

    def _open(self, files: "ModelFiles", options: ServerOptions, statistics: Any) -> Predictor:
        from sagetext.engine.encoder.model import Encoder, runs_on_kernels
        from sagetext.models.fingerprint import fingerprint

        rounded = None
        if statistics and runs_on_kernels(files, self.task, options.engine):
            rounded = [[np.array(each, np.float32) for each in layer] for layer in statistics]
        encoder = Encoder(files, self.task, options.engine, rounded)
        try:
            predictor = self._predictor(encoder, files)
        except BaseException:
            encoder.close()
            raise
        predictor.weights, predictor.precision = fingerprint(files), "fast" if rounded else "exact"
        return predictor

    @abstractmethod
    def _predictor(self, encoder: "Encoder", files: "ModelFiles") -> Predictor: ...

    def _record(
        self, files: "ModelFiles", options: ServerOptions, progress: Progress
    ) -> dict[str, Any]:
        from sagetext.engine.encoder.calibration import LEAST_COSINE
        from sagetext.engine.encoder.model import calibrate, runs_on_kernels

        record: dict[str, Any] = {"version": _VERSION}
        if options.precision == "small":
            raise SagetextError(
                'precision = "small" is only for generation. Set precision = "fast" or "exact".'
            )
        if options.precision == "exact":
            return record
        if not runs_on_kernels(files, self.task, options.engine):
            progress("This model runs on torch, in fp32, whatever the precision.")
            return record
        progress("Rounding the weights to 8 bits")
        found = calibrate(files, self.task, options.engine)
        measured = f"8-bit weights keep a cosine of {found.cosine:.4f} on sample text"
        if not found.cosine >= LEAST_COSINE:
            progress(f"{measured}. That is under {LEAST_COSINE}, so this model runs as exact.")
            return record
        progress(f"{measured}.")
        statistics = [[each.tolist() for each in layer] for layer in found.statistics]
        return record | {"cosine": found.cosine, "statistics": statistics}


def too_long(place: str, field: str, size: str, most: int) -> ApiError:
    message = f"`{place}` has {size}, and the model takes {most} tokens."
    return ApiError(400, message, field=field, code="context_length_exceeded")
