"""Keeps `float16` values in `float32` from one node to the next, as ONNX Runtime does on a CPU.

Models count on it: the squares in a layer norm that is written as nodes are soon past the largest `float16`. A value is
rounded by a `Cast`, and where it leaves the model, a branch or a loop.
"""

from collections.abc import Sequence

import numpy as np

import brograph as bg
from brograph.onnx.graph import Node
from brograph.onnx.values import Known, OnnxValue, is_sequence

# These only move elements. While no input is unrounded, widening would only double tables and caches.
_MOVES = {
    *("Concat", "Expand", "Flatten", "Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile"),
    *("Gather", "GatherElements", "GatherND", "Pad", "TensorScatter", "Transpose", "Unsqueeze", "Where"),
}
# The inputs that a product's kernel widens as it reads. Widened here, a weight would be copied at every call.
_WEIGHTS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2)),
    **{f"com.microsoft.{name}": (1,) for name in ("Attention", "FusedGemm", "FusedMatMul", "TransposeMatMul")},
}
# The input whose own type or bits decide the result.
_AS_STORED = {"BitCast": 0, "CastLike": 1, "IsInf": 0}


class Unrounded:
    """A value that is `float16` in the model, and was computed in `float32`."""

    def __init__(self, wide: OnnxValue) -> None:
        self.wide, self.rounded = wide, wide.astype(bg.float16)


def _has_dtype(value: OnnxValue, dtype: np.dtype[np.generic]) -> bool:
    return isinstance(value, bg.Tensor | Known) and value.dtype == dtype


def rounded(value: OnnxValue) -> OnnxValue:
    return value.rounded if isinstance(value, Unrounded) else value


def wide_inputs(node: Node, inputs: Sequence[OnnxValue]) -> list[OnnxValue] | None:
    """The inputs with `float32` for `float16`, or None if the node would gain nothing from them."""
    if node.subgraphs or (node.op in _MOVES and not any(isinstance(each, Unrounded) for each in inputs)):
        return None
    if not any(_has_dtype(rounded(each), bg.float16) for each in inputs):
        return None

    def wide(position: int, value: OnnxValue) -> OnnxValue:
        if position == _AS_STORED.get(node.op):
            return rounded(value)
        if isinstance(value, Unrounded):
            return value.wide
        is_weight = position in _WEIGHTS.get(node.op, ())
        return value.astype(bg.float32) if _has_dtype(value, bg.float16) and not is_weight else value

    return [wide(*each) for each in enumerate(inputs)]


def typed_like(wide: OnnxValue, declared: OnnxValue) -> OnnxValue:
    """A result from wide inputs, with the type of the one that the same node gives for the model's own types."""
    if _has_dtype(declared, bg.float16) and _has_dtype(wide, bg.float32):
        return Unrounded(wide)
    return declared if is_sequence(declared) else wide
