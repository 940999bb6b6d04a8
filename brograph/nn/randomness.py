"""The one random stream that initialisers and dropout draw from."""

import contextvars

import numpy as np

from brograph.ops.array import random
from brograph.ops.array.elementwise import where
from brograph.ops.support.arguments import as_int
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray

# Made in an empty context, since this module may first be imported while a function is traced.
key = contextvars.Context().run(State, 0, name="random.key")
counter = contextvars.Context().run(State, 0, name="random.counter")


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
    """`x` with each element zeroed with probability `p`, and the others scaled to keep its mean."""
    if p == 0:
        return x
    position = counter.value
    counter.value = position + x.size
    kept = random.bernoulli(key.value, 1 - p, x.shape, counter=position)
    # Scaled in float32 at least: 16 bits cannot hold the factor well enough.
    wide = asarray(x, dtype=np.promote_types(x.dtype, np.float32))
    return asarray(where(kept, wide * (1 / (1 - p) if p < 1 else 0.0), 0.0), dtype=x.dtype)
