"""Random ops. They draw in NumPy, as eager ops, and each call draws anew."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

import brograph as bg
from brograph import Tensor
from brograph.onnx.fallback import eager_op
from brograph.onnx.registry import Call, Raw, converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import Array


def _drawn(call: Call, shape: Sequence[Any], dtype: Any, draw: Callable[[Any, tuple[int, ...]], Any]) -> Tensor:
    stream = call.node.stream

    def sample(lengths: Array) -> list[Array]:
        # Without a seed nothing is kept, so forked processes do not repeat one another.
        return [draw(stream or np.random.default_rng(), lengths.shape[1:])]

    # An empty operand brings the symbolic lengths in.
    return eager_op(call.node, sample, [bg.Spec(shape, dtype)])(bg.zeros((0, *shape), dtype=bg.bool))[0]


def _fractions(call: Call, shape: Sequence[Any]) -> Tensor:
    return _drawn(call, shape, bg.float64, lambda stream, size: stream.random(size))


@converts("RandomNormal")
def normal(
    *, call: Call, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return _drawn(call, shape, dtype_of(dtype), lambda stream, size: stream.standard_normal(size) * scale + mean)


@converts("RandomUniform")
def uniform(
    *, call: Call, shape: list[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float = 0.0
) -> Tensor:
    return _drawn(call, shape, dtype_of(dtype), lambda stream, size: stream.uniform(low, high, size))


@converts("RandomNormalLike", "RandomUniformLike")
def like(x: Tensor, *, call: Call, dtype: int = 0, **attributes: Any) -> Tensor:
    convert: Any = normal if call.node.op == "RandomNormalLike" else uniform
    noise = convert(call=call, shape=x.shape, dtype=TensorProto.DOUBLE, **attributes)
    return noise.astype(dtype_of(dtype) if dtype else x.dtype)


@converts("Bernoulli")
def bernoulli(p: Tensor, *, call: Call, dtype: int = 0, seed: float = 0.0) -> Tensor:
    """1 with probability `p`, as the op is described. Its definition as a function gives that for `1 - p`."""
    return (_fractions(call, p.shape) < p.astype(bg.float64)).astype(dtype_of(dtype) if dtype else p.dtype)


@converts("Dropout")
def dropout(x: Tensor, ratio: Raw = None, training_mode: Raw = None, *, call: Call, seed: int = 0) -> tuple[Any, ...]:
    trains = training_mode is not None and call.read(training_mode).item()
    share = 0 if not trains else 0.5 if ratio is None else call.read(ratio).item()
    if not share:
        return x, bg.ones(x.shape, dtype=bg.bool if call.node.opset >= 10 else x.dtype)
    if not 0 < share < 1:
        raise ValueError(f"the ratio must be in [0, 1), but got {share}")
    kept = _fractions(call, x.shape) >= share
    return x * kept.astype(x.dtype) * (1 / (1 - share)), kept
