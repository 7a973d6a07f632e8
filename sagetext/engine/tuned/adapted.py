"""LoRA adapters on the tuned runner, which adds their updates to an unchanged base's products."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sagetext.contract.errors import SagetextError
from sagetext.engine.kernels import low_rank
from sagetext.engine.prepared_adapter import MANIFEST, LoadedUpdate, PreparedAdapter, write_adapter
from sagetext.engine.tuned import layout
from sagetext.engine.tuned.architecture import Checkpoint, Layer
from sagetext.engine.tuned.packing import Packed, product_sizes
from sagetext.models.config import read_config
from sagetext.models.folder import ModelFiles
from sagetext.models.formats.weights import Weights
from sagetext.models.lora.merge import low_rank_updates
from sagetext.models.lora.updates import MOST_RANK
from sagetext.sizing.adapters import Projection, projections


class AdapterTable:
    """Tells the kernels where an adapter's matrices lie, and keeps them alive."""

    def __init__(
        self,
        updates: Mapping[str, LoadedUpdate],
        places: Mapping[str, Projection],
        sizes: Sequence[tuple[int, int]],
    ) -> None:
        """`sizes` has each product's inputs and outputs, since the kernels check none."""
        self._words = np.zeros((len(sizes), low_rank.PARTS, low_rank.PART_WORDS), np.int64)
        for name, (down, up, outputs, scale) in updates.items():
            place, (rank, inputs) = places.get(name), down.shape
            if not (
                place
                and place.product < len(sizes)
                and rank <= MOST_RANK
                and inputs == sizes[place.product][0]
                and place.column + outputs <= sizes[place.product][1]
            ):
                raise SagetextError(
                    "The adapter's sizes are not those of this model's weights. Prepare both again."
                )
            ranks = self._words[place.product, :, low_rank.RANK]
            part = self._words[place.product, np.count_nonzero(ranks)]
            addresses = down.ctypes.data, up.ctypes.data
            part[: low_rank.SCALE] = *addresses, rank, ranks.sum(), place.column, outputs
            part[low_rank.SCALE :].view(np.float32)[0] = scale
        # All the matrices are views of one array, which any of them keeps alive.
        self._matrix = next(iter(updates.values())).down
        self.address: int = self._words.ctypes.data
        self.kind = low_rank.KINDS.index(self._matrix.dtype.name)


def read_own_adapter(folder: Path, layers: Sequence[Layer[Packed]]) -> AdapterTable | None:
    """That of a model which is an adapter, where `unmerged_checkpoint` has kept it apart."""
    if not (folder / layout.OWN_ADAPTER / MANIFEST).is_file():
        return None
    updates = PreparedAdapter.describe(folder / layout.OWN_ADAPTER).load()
    places = projections(read_config(folder))
    return AdapterTable(updates, places, product_sizes(layers))


def unmerged_checkpoint(files: ModelFiles, out: Path) -> Checkpoint:
    """Leaves a LoRA out of its 16-bit base, since their sum would take 32, and writes it apart."""
    places = projections(files.config)
    updates = {
        layer: update
        for name, update in low_rank_updates(files).items()
        if (layer := name.removesuffix(".weight")) in places and update.rank <= MOST_RANK
    }
    if updates:
        (out / layout.OWN_ADAPTER).mkdir()
        write_adapter(updates, files.config, out / layout.OWN_ADAPTER, rounds=False)
    bases = {f"{layer}.weight": update.base for layer, update in updates.items()}
    return Checkpoint(Weights(files, instead=bases))
