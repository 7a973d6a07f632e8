"""Takes sample text through a model one layer at a time, and rounds each layer for `small`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from sagetext.engine.kernels.block_formats import BlockKind
from sagetext.engine.kernels.products import PANEL
from sagetext.engine.kernels.program import Threads
from sagetext.engine.runner import Floats, Piece
from sagetext.engine.tuned import layout
from sagetext.engine.tuned.architecture import Architecture, Layer, Linear
from sagetext.engine.tuned.cache import Cache
from sagetext.engine.tuned.calibration import Windows
from sagetext.engine.tuned.packing import Packed, pack_floats, pack_layer
from sagetext.engine.tuned.passes import Body
from sagetext.engine.tuned.rounding import round_matrix
from sagetext.engine.tuned.storage import remove_parts, write_parts
from sagetext.engine.tuned.tables import Tables
from sagetext.engine.tuned.workspace import Workspace

# The matrix of the workspace that each of a layer's products reads.
_SOURCES = {
    "qkv": "attention_in",
    "attention_out": "attended",
    "mlp_in": "mlp_in",
    "mlp_out": "activated",
}


class LayerwisePass:
    """Runs each layer in fp32 as a model of its own, whose embeddings are the residual stream."""

    def __init__(
        self,
        model: Architecture,
        shape: layout.Shape,
        out: Path,
        threads: Threads,
        calibration: Windows,
        held_out: Windows,
    ) -> None:
        windows = [*calibration, *held_out]
        self._model, self._scratch = model, out / "layer.data"
        self._stream = np.concatenate(
            [model.embeddings[list(ids)] * np.float32(model.embedding_scale) for ids in windows]
        )
        self._rows = [range(*ends) for ends in pairwise([0, *accumulate(map(len, windows))])]
        self._calibration_tokens = sum(map(len, calibration))
        if model.positions is not None:
            self._stream += np.concatenate([model.positions[: len(ids)] for ids in windows])
        tables = Tables(out, shape)
        tables.embeddings, tables.head, tables.positions = self._stream, self._stream, None
        shape = replace(shape, layers=1, embedding_scale=1.0)
        self._space = Workspace(shape, tables, Cache(shape, 1, max(map(len, windows))), threads)
        # For each window, what the final norm makes of the stream so far.
        self.hidden: list[Floats] = []

    def rounded(self, n: int, layer: Layer[Linear]) -> Layer[Packed]:
        """Call it for each layer in turn."""
        seen = self._advance(layer)
        names = {id(getattr(layer, name)): name for name in _SOURCES}

        def pack(linear: Linear) -> Packed:
            name = names[id(linear)]
            return round_matrix(linear, seen.pop(name), self._kinds(name))

        return pack_layer(layer, pack)

    def _advance(self, layer: Layer[Linear]) -> dict[str, Floats]:
        """Gives the inputs of each product, for the calibration's tokens."""
        write_parts(self._scratch, [pack_layer(layer, pack_floats), self._model.final_norm])
        body = Body(self._scratch, self._space, None)
        seen = {
            name: np.empty((self._calibration_tokens, len(getattr(layer, name).weight)), np.float32)
            for name in _SOURCES
        }
        self.hidden = []
        for rows in self._rows:
            self.hidden.append(body.run([Piece(0, 0, list(rows), wanted=len(rows))])[0])
            kept = {"residual": self._stream}
            if rows.stop <= self._calibration_tokens:
                kept |= {_SOURCES[name]: inputs for name, inputs in seen.items()}
            for name, array in kept.items():
                columns = array.shape[1]
                array[rows.start : rows.stop] = self._space.matrix(name, columns)[
                    : len(rows), :columns
                ]
        del body
        remove_parts(self._scratch)
        return seen

    def _kinds(self, name: str) -> Mapping[int, BlockKind]:
        """The attention's values are few, and their errors cost most, so they get a fifth bit."""
        model = self._model
        if name != "qkv":
            return {0: "small4"}
        values = (model.heads + model.kv_heads) * model.head_size
        return {0: "small4", values - values % PANEL: "small5"}
