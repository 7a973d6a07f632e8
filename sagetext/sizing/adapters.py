"""Whether an adapter fits a base and can share its batch, and the memory that it then takes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sagetext.contract.errors import SagetextError
from sagetext.models import layout
from sagetext.models.families import FAMILIES, Config, text_config
from sagetext.models.formats.checkpoint import read_tensors
from sagetext.models.formats.tensors import ITEM_SIZES
from sagetext.models.formats.weights import read_floats
from sagetext.models.lora.adapter import Adapter, read_adapter
from sagetext.models.lora.updates import MustBeMergedError, Update, read_updates
from sagetext.sizing.dimensions import Dimensions

# The linear layers whose outputs lie side by side in each of a layer's four products.
_LLAMA = (
    "layers",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_NAMES = {
    "gpt2": ("h", ("attn.c_attn",), ("attn.c_proj",), ("mlp.c_fc",), ("mlp.c_proj",)),
    "gpt_neo": (
        "h",
        ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        ("attn.attention.out_proj",),
        ("mlp.c_fc",),
        ("mlp.c_proj",),
    ),
    "gpt_neox": (
        "layers",
        ("attention.query_key_value",),
        ("attention.dense",),
        ("mlp.dense_h_to_4h",),
        ("mlp.dense_4h_to_h",),
    ),
    "phi3": ("layers", ("self_attn.qkv_proj",), _LLAMA[2], ("mlp.gate_up_proj",), _LLAMA[4]),
}
OWN_ENDPOINT = "serve it merged, as a model of `models` with no `endpoint`"
# The kernels take a matrix's outputs in panels of this many.
PANEL = 32


class Projection(NamedTuple):
    """A linear layer of a tuned family, and where the tuned runner computes it."""

    inputs: int
    outputs: int
    # Counts through the model: each layer has its qkv, attention's output, and the MLP's two.
    product: int
    # Its first column in that product.
    column: int
    # GPT-NeoX has each head's query, key and value together, where the runner wants them apart.
    interleaved_heads: int = 0

    def runner_order(self) -> list[int] | slice:
        """The checkpoint's outputs, in the order of the product's columns."""
        if not self.interleaved_heads:
            return slice(None)
        by_head = np.arange(self.outputs).reshape(self.interleaved_heads, 3, -1)
        return list(by_head.swapaxes(0, 1).ravel())


def projections(config: Config) -> dict[str, Projection]:
    """By their names without a prefix. It is empty for a model of any other family."""
    family, model = text_config(config).get("model_type"), Dimensions(config)
    if family not in FAMILIES:
        return {}
    stack, *products = _NAMES.get(family, _LLAMA)
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    sizes = (
        (model.width, [queries, keys, keys]),
        (queries, [model.width]),
        (model.width, [model.inner] * (1 + FAMILIES[family].gated)),
        (model.inner, [model.width]),
    )
    found = {}
    for layer in range(model.layers):
        for n, (names, (inputs, parts)) in enumerate(zip(products, sizes, strict=True)):
            heads, column = model.heads if (family, n) == ("gpt_neox", 0) else 0, 0
            for name, outputs in zip(names, parts if names[1:] else [sum(parts)], strict=True):
                place = Projection(inputs, outputs, 4 * layer + n, column, heads)
                found[f"{stack}.{layer}.{name}"] = place
                column += outputs
    return found


def why_not_batchable(adapter_folder: Path, base_config: Config) -> str | None:
    """A whole message, with its fix. None where the adapter can run in this base's batch."""
    try:
        adapter = read_adapter(adapter_folder, generates=True)
        check_finite(adapter, fitting_updates(adapter, base_config))
    except SagetextError as error:
        return str(error)
    return None


def merged_host_message(adapter: object) -> str:
    return (
        f"The adapter {adapter} cannot run on a model that is itself an adapter, since both would "
        "change its answers. Set that endpoint's model to their base, and add both as adapters."
    )


def fitting_updates(adapter: Adapter, base_config: Config) -> dict[str, Update]:
    """Only transformers knows the layers of another family, so here only its width is checked."""
    updates, width = read_updates(adapter), Dimensions(base_config).width
    if known := projections(base_config):
        check_sizes(adapter, updates, {name: each[:2] for name, each in known.items()})
    elif width and not any(width in update.sizes for update in updates.values()):
        raise _another_base_error(adapter, f"none of its layers has the base's width of {width}")
    return updates


def check_sizes(
    adapter: Adapter, updates: Mapping[str, Update], sizes: Mapping[str, tuple[int, ...] | None]
) -> None:
    """`sizes` has the inputs and outputs of the base's layers, or None where one is not linear."""
    for name, update in updates.items():
        if name not in sizes:
            raise _another_base_error(adapter, f"the base has no {name}")
        if sizes[name] is None:
            raise MustBeMergedError(adapter, f"changes {name}, which is not a plain linear layer")
        if update.sizes != sizes[name]:
            raise _another_base_error(
                adapter,
                f"its {name} has {update.sizes} inputs and outputs, and the base's {sizes[name]}",
            )


def check_finite(adapter: Adapter, updates: Mapping[str, Update]) -> None:
    for name, update in updates.items():
        matrices = map(read_floats, (update.down, update.up))
        if not (math.isfinite(update.scale) and all(np.isfinite(m).all() for m in matrices)):
            raise SagetextError(
                f"In {adapter.folder}, {name} holds NaN or infinity, so the training diverged. "
                "Use an earlier checkpoint."
            )


def adapter_bytes(adapter_folder: Path, precision: str) -> int:
    """The most memory that an adapter takes in its base's batch. It reads only a header."""
    files = [adapter_folder / name for name in layout.ADAPTER_WEIGHTS]
    tensors = read_tensors([next((path for path in files if path.is_file()), files[0])])
    saved = max((ITEM_SIZES[each.dtype] for each in tensors.values()), default=0)
    mixed = len({each.dtype for each in tensors.values()}) > 1
    number_bytes = 2 if precision != "exact" or (saved == 2 and not mixed) else 4
    total = 0
    for name, tensor in tensors.items():
        rows, *rest = tensor.shape or (1,)
        size = (rows + -rows % PANEL if "lora_B" in name else rows) * math.prod(rest)
        total += (size + -size % PANEL) * number_bytes
    return total


def _another_base_error(adapter: Adapter, reason: str) -> SagetextError:
    return SagetextError(
        f"The adapter {adapter.folder} was not trained on this endpoint's model: {reason}. Put it "
        "on an endpoint of its own base, or serve it merged: keep it out of the adapters folder, "
        "set models.NAME.model to it, and do not set models.NAME.endpoint."
    )
