"""Dropout, and the one random stream that it and the initialisers draw from."""

import contextvars

from brograph.ir import build
from brograph.ir.node import Node
from brograph.ops.array import random
from brograph.ops.support.arguments import as_float
from brograph.tensor.dim import wrap_length
from brograph.tensor.state import Count, State
from brograph.transforms.mapping import own_part

# Made in an empty context, since this module may first be imported while a function is traced.
key = contextvars.Context().run(State, 0, name="random.key")
counter = contextvars.Context().run(Count, 0, name="random.counter")


def as_probability(op: str, name: str, value: object) -> float:
    probability = as_float(op, name, value)
    if not 0 <= probability <= 1:
        raise ValueError(f"{op}: {name} must be in [0, 1], but got {probability}")
    return probability


def dropped(x: Node, p: float) -> Node:
    """`x` with each element zeroed with probability `p`, and the others scaled to keep its mean."""
    position, counter.value = own_part(counter.value, x.size)
    kept = random.bernoulli(key.value, 1 - p, list(map(wrap_length, x.shape)), counter=position)
    # Scaled in float32 at least: 16 bits cannot hold the factor well enough.
    return build.convert(build.where(kept._node, build.widen(x) * (1 / (1 - p) if p < 1 else 0.0), 0.0), x.dtype)
