"""A prepared adapter: a LoRA's matrices, laid out for either runner to apply beside its base."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from sagetext.contract.errors import SagetextError
from sagetext.engine.tuned.packing import padded
from sagetext.models.families import Config, text_config
from sagetext.models.formats.weights import numpy_type, read_floats
from sagetext.models.lora.updates import Update
from sagetext.sizing.adapters import PANEL, Projection, projections
from sagetext.sizing.dimensions import Dimensions

MANIFEST = "sagetext-adapter.json"
# It has its own checksum, which is checked as it is read. So a start need not read it.
DATA = "adapter.data"
# Raise it whenever a folder that was prepared before would load wrongly, or not at all.
FORMAT = 1

_CACHE_LINE = 64
_FIX = "Prepare the adapter again."


class LoadedUpdate(NamedTuple):
    # [rank, inputs]
    down: NDArray[Any]
    # [panel, rank, a panel's outputs], in the tuned runner's order and padded with zeros.
    up: NDArray[Any]
    outputs: int
    scale: float


@dataclass(frozen=True)
class PreparedAdapter:
    folder: Path
    # Of the files that it was prepared from.
    digest: str
    # The `outline` of the base that it was checked against.
    base: str
    # The type of its numbers, and whether they were rounded to that.
    kind: str
    rounded: bool
    # The bytes of its data, which is the memory that it takes.
    size: int

    @classmethod
    def describe(cls, folder: Path) -> Self:
        """Reads the manifest alone."""
        fields = _manifest(folder)
        try:
            adapter = cls(folder, **fields["adapter"])
            whole = (folder / DATA).stat().st_size == adapter.size
        except (OSError, KeyError, TypeError):
            whole = False
        if not whole:
            raise _damage_error(folder)
        return adapter

    def load(self) -> dict[str, LoadedUpdate]:
        """It is read and not mapped, because each mapping would keep a file open."""
        fields, space = _manifest(self.folder), np.empty(self.size + _CACHE_LINE, np.uint8)
        data = space[-space.ctypes.data % _CACHE_LINE :][: self.size]
        try:
            with (self.folder / DATA).open("rb") as file:
                file.readinto(data.data)
            same = type(self)(self.folder, **fields["adapter"]) == self
            if (
                not same
                or _checksum(fields["layers"], zlib_ng.crc32(data.data)) != fields["checksum"]
            ):
                raise _damage_error(self.folder)
        except (OSError, KeyError, TypeError):
            raise _damage_error(self.folder) from None
        numbers, start, loaded = data.view(numpy_type(self.kind)), 0, {}
        for name, (rank, inputs, outputs, scale) in fields["layers"].items():
            matrices = []
            for shape in (rank, inputs), (padded(outputs) // PANEL, rank, PANEL):
                matrices.append(numbers[start : start + math.prod(shape)].reshape(shape))
                start += padded(math.prod(shape))
            loaded[name] = LoadedUpdate(matrices[0], matrices[1], outputs, scale)
        return loaded


def outline(config: Config) -> str:
    """What two models must have in common for an adapter of one to fit the other."""
    model = Dimensions(config)
    return (
        f"a {text_config(config).get('model_type')} of {model.layers} layers, a width of "
        f"{model.width}, {model.heads} and {model.kv_heads} heads of {model.head_size}, and an "
        f"MLP of {model.inner}"
    )


def write_adapter(
    updates: Mapping[str, Update], base: Config, out: Path, *, digest: str = "", rounds: bool
) -> None:
    """If it `rounds`, numbers of 32 bits become bfloat16, which is finer than the base's 8 bits."""
    saved = {matrix.dtype for each in updates.values() for matrix in (each.down, each.up)}
    narrow = saved in ({"bfloat16"}, {"float16"})
    kind = saved.pop() if narrow else "bfloat16" if rounds else "float32"
    places, layers, checksum = projections(base), {}, 0
    with (out / DATA).open("wb") as file:
        for name, update in updates.items():
            for matrix in read_floats(update.down), _panels(update, places.get(name)):
                numbers = np.zeros(padded(matrix.size), numpy_type(kind))
                numbers[: matrix.size] = matrix.ravel()
                file.write(data := numbers.tobytes())
                checksum = zlib_ng.crc32(data, checksum)
            layers[name] = [update.rank, *update.sizes, update.scale]
        size = file.tell()
    adapter = PreparedAdapter(out, digest, outline(base), kind, rounds and not narrow, size)
    fields = {
        "format": FORMAT,
        "adapter": {name: value for name, value in vars(adapter).items() if name != "folder"},
        "checksum": _checksum(layers, checksum),
        "layers": layers,
    }
    (out / MANIFEST).write_text(json.dumps(fields), encoding="utf-8")


def _panels(update: Update, place: Projection | None) -> NDArray[np.float32]:
    up = read_floats(update.up)[place.runner_order() if place else slice(None)]
    up = np.pad(up, [(0, -len(up) % PANEL), (0, 0)])
    return up.reshape(-1, PANEL, update.rank).swapaxes(1, 2)


def _checksum(layers: object, of_data: int) -> int:
    return zlib_ng.crc32(json.dumps(layers).encode(), of_data)


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        found = fields["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise SagetextError(f"{folder} holds no readable {MANIFEST}. {_FIX}") from None
    if found != FORMAT:
        raise SagetextError(
            f"{folder} was prepared in format {found}, and this version of sagetext reads adapters "
            f"of format {FORMAT}. {_FIX}"
        )
    return fields


def _damage_error(folder: Path) -> SagetextError:
    return SagetextError(f"The adapter in {folder} has changed since it was written. {_FIX}")
