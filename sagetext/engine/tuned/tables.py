"""The embeddings and the true output head. They are mapped, so only rows in use take memory."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.tuned import layout
from sagetext.engine.tuned.architecture import Architecture
from sagetext.engine.tuned.packing import TABLE_KINDS, narrowest


class Tables:
    def __init__(self, folder: Path, shape: layout.Shape) -> None:
        def mapped(name: str, rows: int | None = None) -> NDArray[Any]:
            table = np.asarray(np.load(folder / name, mmap_mode="r"))
            if table.shape != (rows or len(table), shape.width):
                raise ValueError(f"{name} has the wrong shape")
            return table

        self.embeddings = mapped(layout.EMBEDDINGS)
        self.head, self.positions = self.embeddings, None
        if (folder / layout.HEAD).exists():
            self.head = mapped(layout.HEAD, len(self.embeddings))
        if (folder / layout.POSITIONS).exists():
            self.positions = mapped(layout.POSITIONS, shape.context_length)


def kind_of(table: NDArray[Any]) -> str:
    return TABLE_KINDS[table.dtype.name]


def save_tables(model: Architecture, out: Path) -> None:
    tables = {
        layout.EMBEDDINGS: model.embeddings,
        layout.HEAD: model.head,
        layout.POSITIONS: model.positions,
    }
    for name, table in tables.items():
        if table is not None:
            np.save(out / name, np.ascontiguousarray(narrowest(table)))
