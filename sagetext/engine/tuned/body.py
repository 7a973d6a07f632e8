"""Builds the graph of the layers, in fp32 or in 8 bits.

Tokens are rows of one matrix, whatever sequence they belong to, so no product is padded. Only
attention sees them by slot: `lanes` picks a row for each place in [slot, token], and `rows` picks
the places back.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sagetext.engine.tuned.architecture import Architecture, Layer, Linear, Norm
from sagetext.engine.tuned.layout import PADDING
from sagetext.engine.tuned.quantize import Statistics, add_quantized, smoothed
from sagetext.engine.tuned.writer import Graph

HIDDEN = "hidden"

# The attention operator's optional inputs, from position_ids to k_norm_weight.
_UNUSED_ATTENTION_INPUTS = ("",) * 7
_Operator = tuple[str, dict[str, float]]
_TANH_GELU: _Operator = ("FastGelu", {})
_SILU = ("QuickGelu", {"alpha": 1.0})
_ACTIVATIONS: dict[str, _Operator] = {
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu": ("Gelu", {}),
    "relu": ("Relu", {}),
    "silu": _SILU,
    "swish": _SILU,
}


def taps(layer: int) -> tuple[str, str]:
    """The names of the outputs of a layer's two norms, which calibration reads."""
    return f"qkv_in.{layer}", f"mlp_in.{layer}"


def build_body(
    model: Architecture,
    data: Path,
    on_layer: Callable[[int], None],
    statistics: dict[str, Statistics] | None = None,
) -> Graph:
    """In 8 bits if it is given the statistics of the taps, else in fp32."""
    builder = _Builder(model, Graph(data), quantized=statistics is not None)
    for n in range(model.layers):
        on_layer(n)
        layer = model.layer(n)
        if statistics is not None:
            layer = smoothed(layer, *(statistics[tap] for tap in taps(n)))
        builder.add_layer(n, layer)
    builder.graph.outputs.append(builder.add_norm(model.final_norm, HIDDEN))
    return builder.graph


class _Builder:
    def __init__(self, model: Architecture, graph: Graph, *, quantized: bool) -> None:
        self.graph = graph
        self._model = model
        self._quantized = quantized
        self._residual = graph.input("embeddings", np.float32, "tokens", model.embeddings.shape[1])
        graph.input("lanes", np.int64, "slots", "longest")
        graph.input("rows", np.int64, "tokens", 2)
        graph.input("wanted", np.int64, "wanted")
        graph.input("counts", np.int32, "slots")
        graph.input("last_positions", np.int32, "slots")
        graph.input("total_length", np.int32, 1)
        self._rotary = "", ""
        if model.frequencies is not None:
            positions = np.arange(model.context_length + PADDING, dtype=np.float32)
            angles = np.outer(positions, model.frequencies)
            self._rotary = graph.constant(np.cos(angles)), graph.constant(np.sin(angles))

    def add_layer(self, n: int, layer: Layer) -> None:
        graph = self.graph
        qkv_in, mlp_in = taps(n)
        qkv = self._linear(self.add_norm(layer.attention_norm, qkv_in), layer.qkv)
        by_slot = self._attention(n, layer, graph.add("Gather", qkv, "lanes"))
        attended = graph.add("GatherND", by_slot, "rows")
        if n == self._model.layers - 1:
            # After the last attention, only the positions whose logits are wanted matter.
            attended = graph.add("Gather", attended, "wanted")
            self._residual = graph.add("Gather", self._residual, "wanted")
        self._add_to_residual(self._linear(attended, layer.attention_out))
        self.add_norm(layer.mlp_norm, mlp_in)
        first, *gate = (self._linear(mlp_in, linear) for linear in layer.mlp_in)
        op, attributes = _ACTIVATIONS[self._model.activation]
        activated = graph.add(op, first, outputs=(), **attributes)
        if gate:
            activated = graph.add("Mul", activated, *gate)
        self._add_to_residual(self._linear(activated, layer.mlp_out))

    def add_norm(self, norm: Norm, output: str) -> str:
        graph, epsilon = self.graph, float(self._model.epsilon)
        weights = graph.constant(norm.scale), graph.constant(norm.shift)
        # The fused SkipLayerNormalization is not vectorized, and takes seven times as long.
        op = "RMSNormalization" if norm.shift is None else "LayerNormalization"
        return graph.add(op, self._residual, *weights, outputs=(output,), epsilon=epsilon)

    def _add_to_residual(self, update: str) -> None:
        self._residual = self.graph.add("Add", self._residual, update)

    def _linear(self, value: str, linear: Linear) -> str:
        graph = self.graph
        if self._quantized:
            return add_quantized(graph, value, linear, bits=8)
        return graph.add("Gemm", value, graph.constant(linear.weight), graph.constant(linear.bias))

    def _attention(self, n: int, layer: Layer, qkv: str) -> str:
        graph, model = self.graph, self._model
        shape = "slots", model.kv_heads, "positions", model.head_size
        past = [graph.input(f"past.{n}.{part}", np.float32, *shape) for part in (0, 1)]
        present = [f"present.{n}.{part}" for part in (0, 1)]
        graph.outputs += present
        return graph.add(
            "GroupQueryAttention",
            *(qkv, "", "", *past, "last_positions", "total_length", *self._rotary),
            *_UNUSED_ATTENTION_INPUTS,
            "counts",
            outputs=(graph.name(), *present),
            num_heads=model.heads,
            kv_num_heads=model.kv_heads,
            scale=float(layer.attention_scale),
            local_window_size=layer.window or -1,
            do_rotary=int(model.frequencies is not None),
        )
