"""Primitives with no operands."""

from typing import NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.buffer import Buffer
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Kind, Primitive, Scalar, full


class Input(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    # The same on every call, so that what is derived from it may be computed once.
    weight: bool = False


class Constant(NamedTuple):
    buffer: Buffer


class Full(NamedTuple):
    value: Scalar
    shape: Shape
    dtype: DType


class Empty(NamedTuple):
    shape: Shape
    dtype: DType


class Iota(NamedTuple):
    length: Length


input_: Primitive = Primitive("input", Kind.LEAF, lambda a: (a.shape, a.dtype), None, Input)

# A realized tensor. Capturing a graph turns each into an input, so passes and kernels never see values.
constant: Primitive = Primitive("constant", Kind.LEAF, lambda a: (a.buffer.shape, a.buffer.dtype), None, Constant)

# Make these with `node.full`, which brings the value into canonical form.
full_: Primitive = Primitive(
    "full",
    Kind.GENERATED,
    lambda a: (a.shape, a.dtype),
    lambda a: np.broadcast_to(np.array(a.value, a.dtype), a.shape),
    Full,
    lambda draw: [full(3, (2, 19), dtype) for dtype in dtypes.BY_NAME.values()],
    cost=0,
)

# Unspecified contents, for updates that go on to overwrite all of them.
empty: Primitive = Primitive(
    "empty", Kind.GENERATED, lambda a: (a.shape, a.dtype), lambda a: np.zeros(a.shape, a.dtype), Empty, group="empty"
)

iota: Primitive = Primitive(
    "iota",
    Kind.GENERATED,
    lambda a: ((a.length,), dtypes.int64),
    lambda a: np.arange(a.length, dtype=np.int64),
    Iota,
    lambda draw: [iota(length=37)],
)
