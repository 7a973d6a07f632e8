"""A model's weights as float32 arrays, read one at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sagetext.contract.errors import SagetextError
from sagetext.models.config import refuse_quantized
from sagetext.models.families import FAMILIES, text_config
from sagetext.models.folder import ModelFiles
from sagetext.models.formats.checkpoint import not_a_number_error, read_checkpoint
from sagetext.models.formats.tensors import StoredTensor


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def read_stored(tensor: StoredTensor) -> NDArray[Any]:
    """A new, writable array, in the type that the tensor was saved in."""
    dtype = numpy_type(tensor.dtype)
    stored = np.fromfile(tensor.path, dtype, count=tensor.span, offset=tensor.offset)
    if stored.size < tensor.span:
        raise SagetextError(f"{tensor.path} changed while it was being read. Try again.")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(stored, tensor.shape, strides)


def read_floats(tensor: StoredTensor) -> NDArray[np.float32]:
    return np.asarray(read_stored(tensor), dtype=np.float32, order="C")


class Weights(Mapping[str, NDArray[np.float32]]):
    """Names have no `transformer.` or `model.` prefix. Each look-up reads a new, writable array."""

    def __init__(
        self, files: ModelFiles, instead: Mapping[str, StoredTensor] | None = None
    ) -> None:
        """The tensors in `instead` take the place of those in the files."""
        refuse_quantized(files.folder, files.config)
        self._folder = files.folder
        self._tensors = read_checkpoint(files.weights) | dict(instead or {})
        config = text_config(files.config)
        family = FAMILIES.get(config["model_type"])
        if family and "lm_head.weight" in self._tensors and family.tied(config):
            self._tensors.setdefault(family.embedding, self._tensors["lm_head.weight"])

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        weight = read_floats(self._tensors[name])
        # Unlike isnan, this makes no second array.
        if np.isnan(weight.max(initial=0)):
            raise not_a_number_error(self._folder, name)
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
