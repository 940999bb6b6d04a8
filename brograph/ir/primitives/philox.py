"""The block cipher behind `random`: Philox4x32-10. As separate operations it would fill a kernel."""

from typing import Any

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Kind, Node, Primitive
from brograph.ir.primitives.rules import expect, expect_dtype

_ROUNDS = 10
_LOW = 2**32 - 1


def _philox_type(_: Any, block: Node, key: Node) -> tuple[Shape, DType]:
    expect_dtype("philox", [dtypes.uint64], block, key)
    expect(block.shape == key.shape, "philox", "operands must share a shape", block, key)
    return block.shape, block.dtype


def _philox(_: Any, block: Array, key: Array) -> Array:
    w0, w1, w2, w3 = block & _LOW, block >> 32, np.zeros_like(block), np.zeros_like(block)
    for number in range(_ROUNDS):
        m, n = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        k0, k1 = key + number * 0x9E3779B9, (key >> 32) + number * 0xBB67AE85
        w0, w1, w2, w3 = (n >> 32 ^ w1 ^ k0) & _LOW, n, (m >> 32 ^ w3 ^ k1) & _LOW, m
    return w0 | w1 << 32


# The first two 32-bit words of a block, the first in the low half.
philox: Primitive = Primitive(
    "philox",
    Kind.ELEMENTWISE,
    _philox_type,
    _philox,
    samples=lambda draw: [philox(*(draw((37,), "uint64", 0, 2**63 - 1) * 3 for _ in range(2)))],
    cost=160,
)
