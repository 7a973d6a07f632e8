"""Zeroed memory that starts on a page, and takes room only as it is used."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from sagetext.engine.runner import Floats
from sagetext.engine.tuned.packing import padded

# Rows whose distance is a multiple of 4 KiB would compete for one set of the processor's cache.
_ROW_GAP = 16


def allocate(size: int) -> NDArray[np.uint8]:
    """In small pages: numpy asks for huge ones, which the first write would take whole."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, size, **private)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def matrix(rows: int, columns: int) -> Floats:
    """Has room for whole panels. A product's source must keep the columns past its own at zero."""
    stride = padded(columns) + _ROW_GAP
    return allocate(rows * stride * 4).view(np.float32).reshape(rows, stride)
