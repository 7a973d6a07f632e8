"""What a step reads and writes besides the weights."""

import numpy as np

from sagetext.engine.kernels.program import Threads
from sagetext.engine.runner import Floats
from sagetext.engine.tuned.cache import Cache
from sagetext.engine.tuned.layout import Shape
from sagetext.engine.tuned.memory import matrix
from sagetext.engine.tuned.tables import Tables

# A piece of a prompt, and a token for each of the other sequences. More take a second step.
MOST_ROWS = 544


class Workspace:
    """A model and its draft share one."""

    def __init__(self, shape: Shape, tables: Tables, cache: Cache, threads: Threads) -> None:
        self.shape, self.tables, self.cache, self.threads = shape, tables, cache, threads
        # For each row: its token, its speaker's token or -1, its slot and its position.
        self.inputs = np.zeros((4, MOST_ROWS), np.int64)
        self._matrices: dict[tuple[str, int], Floats] = {}
        self._angles: dict[bytes, Floats] = {}

    def matrix(self, name: str, columns: int, rows: int = MOST_ROWS) -> Floats:
        if (name, columns) not in self._matrices:
            self._matrices[name, columns] = matrix(rows, columns)
        return self._matrices[name, columns]

    def angles(self, frequencies: Floats) -> Floats:
        if (key := frequencies.tobytes()) not in self._angles:
            angles = np.outer(np.arange(self.cache.context_length, dtype=np.float32), frequencies)
            self._angles[key] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return self._angles[key]
