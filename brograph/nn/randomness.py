"""How layers use the random stream."""

import numpy as np

from brograph.ops.layers import dropout
from brograph.ops.layers.dropout import counter, key
from brograph.ops.support.arguments import as_int
from brograph.tensor.tensor import Tensor


def seed(n: int) -> None:
    """Restarts the stream behind initialisers and dropout, in jitted functions too. A process starts with seed 0."""
    key.value = np.array(as_int("nn.seed", "n", n) % 2**64, np.uint64).view(np.int64)
    counter.value = 0


def next_generator() -> np.random.Generator:
    """For one parameter's first value. NumPy draws it, so that making a model compiles nothing."""
    position = counter.value.item()
    counter.value = position + 1
    return np.random.default_rng([key.value.item() % 2**64, position % 2**64])


def dropped(x: Tensor, p: float) -> Tensor:
    return Tensor(dropout.dropped(x._node, p)) if p else x
