"""Makes parameters with their first values, and checks the arguments of layers. `layer` is the name to blame."""

from typing import Any

import numpy as np

from brograph.ir import dtypes
from brograph.ir.node import Array
from brograph.nn.randomness import next_generator
from brograph.ops.support.arguments import DTypeLike, as_dtype, as_int
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray


def as_size(layer: str, name: str, value: Any) -> int:
    size = as_int(layer, name, value)
    if size < 1:
        raise ValueError(f"{layer}: {name} must be at least 1, but got {size}")
    return size


def float_tensor(layer: str, values: Array, dtype: DTypeLike | None) -> Tensor:
    chosen = as_dtype(layer, dtype, dtypes.float32)
    if chosen not in dtypes.FLOATS:
        raise TypeError(f"{layer}: dtype must be a float, but got {chosen}")
    return asarray(values, dtype=chosen)


def parameter(layer: str, values: Array, dtype: DTypeLike | None) -> State:
    return State(float_tensor(layer, values, dtype))


def uniform(shape: tuple[int, ...], bound: float) -> Array:
    return (next_generator().random(shape, np.float32) * 2 - 1) * bound


def normal(shape: tuple[int, ...], deviation: float = 1.0) -> Array:
    return next_generator().standard_normal(shape, np.float32) * deviation


def value_of(state: State | None) -> Tensor | None:
    return None if state is None else state.value
