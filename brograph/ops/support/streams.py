"""The stream behind `random`: Philox4x32-10, on `uint64` nodes that each hold a 32-bit word."""

import math

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import elementwise as pointwise
from brograph.tensor.tensor import asarray

_LOW = 2**32 - 1


def word_argument(value: int) -> Node:
    """`value` modulo `2**64`, held in memory: an integer scalar is part of a kernel's code, and would recompile it."""
    return asarray(np.array(value % 2**64, np.uint64))._node


def _first_two_words(key: Node, blocks: Node) -> tuple[Node, Node]:
    words = elementwise("philox", blocks, key)
    return words & _LOW, words >> 32


def _unit(word: Node) -> Node:
    return build.convert(build.convert(word >> 8, dtypes.int32), dtypes.float32) * 2.0**-24


def uniform_at(key: Node, blocks: Node) -> Node:
    return _unit(_first_two_words(key, blocks)[0])


def normal_at(key: Node, blocks: Node) -> Node:
    radial, angular = map(_unit, _first_two_words(key, blocks))
    return pointwise.sqrt(pointwise.log(1 - radial) * -2) * pointwise.cos(angular * math.tau)
