"""The stream behind `random`: Philox4x32-10, on `uint64` nodes that each hold a 32-bit word."""

import math

import numpy as np

from brograph.frontend.tensor import asarray
from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ir.primitives import elementwise as pointwise

_ROUNDS = 10
_LOW = 2**32 - 1


def word_argument(value: int) -> Node:
    """`value` modulo `2**64`, held in memory: an integer scalar is part of a kernel's code, and would recompile it."""
    return asarray(np.array(value % 2**64, np.uint64))._node


def _first_two_words(key: Node, blocks: Node) -> tuple[Node, Node]:
    # Only the words that are multiplied are cut to 32 bits. What the others hold above those never reaches them.
    w0, w1 = blocks & _LOW, blocks >> 32
    k0, k1 = key, key >> 32
    # The first round, in which the other two words are 0.
    m = w0 * 0xD2511F53
    w0, w1, w2, w3 = (w1 ^ k0) & _LOW, build.full_like(m, 0), ((m >> 32) ^ k1) & _LOW, m
    for number in range(1, _ROUNDS):
        m, n = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        w0 = ((n >> 32) ^ w1 ^ (k0 + number * 0x9E3779B9)) & _LOW
        w2 = ((m >> 32) ^ w3 ^ (k1 + number * 0xBB67AE85)) & _LOW
        w1, w3 = n, m
    return w0, w1 & _LOW


def _unit(word: Node) -> Node:
    return build.convert(build.convert(word >> 8, dtypes.int32), dtypes.float32) * 2.0**-24


def uniform_at(key: Node, blocks: Node) -> Node:
    return _unit(_first_two_words(key, blocks)[0])


def normal_at(key: Node, blocks: Node) -> Node:
    radial, angular = map(_unit, _first_two_words(key, blocks))
    return pointwise.sqrt(pointwise.log(1 - radial) * -2) * pointwise.cos(angular * math.tau)
