"""Finding a place in the order of a long row without sorting it. Values fall, and equal ones go by rising position."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import elementwise as pointwise, reductions, running, views

_BLOCK = 64
# A pass over the row is limited by its loads, so it may as well try three bounds as one.
_BITS_PER_PASS = 2


def row_sum(x: Node) -> Node:
    return build.reduce(x, "add", [-1])


def running_sum(x: Node) -> Node:
    return running.running_sum(x, axis=x.ndim - 1, reverse=False)


def count_of(flags: Node) -> Node:
    """How many hold in each row."""
    return row_sum(build.convert(flags, dtypes.int64))


def pick(rows: Node, positions: Node) -> Node:
    return views.gather(rows, positions, axis=rows.ndim - 1)


def _by_blocks(rows: Node, combine: str) -> Node:
    """One value for each block of a row, the last of which may be short."""
    *leading, length = rows.shape
    whole = length // _BLOCK
    blocks = build.reshape(build.narrow(rows, -1, 0, whole * _BLOCK), (*leading, whole, _BLOCK))
    found = build.reshape(build.reduce(blocks, combine, [-1]), (*leading, whole))
    if length % _BLOCK == 0:
        return found
    rest = build.narrow(rows, -1, whole * _BLOCK, length - whole * _BLOCK)
    return build.concat([found, build.reduce(rest, combine, [-1])], -1)


def _positions_in(blocks: Node) -> Node:
    """The positions that the listed blocks cover, which in the last block may lie beyond the row."""
    starts = build.reshape(blocks * _BLOCK, (*blocks.shape, 1))
    covered = starts + build.positions((*blocks.shape, _BLOCK), -1)
    return build.reshape(covered, (*blocks.shape[:-1], blocks.shape[-1] * _BLOCK))


def leading_positions(rows: Node, count: Length) -> Node:
    """Where the first `count` of each row of floats are. They lie in the `count` blocks with the largest maxima."""
    length = rows.shape[-1]
    if not (isinstance(length, int) and isinstance(count, int) and 4 * count * _BLOCK <= length):
        return reductions.top_positions(rows, k=count, largest=True)
    best = reductions.top_positions(_by_blocks(rows, "maximum"), k=count, largest=True)
    # Back in the row's order, which decides between equals.
    candidates = _positions_in(pick(best, reductions.top_positions(best, k=count, largest=False)))
    values = build.where(candidates < length, pick(rows, candidates), -np.inf)
    return pick(candidates, reductions.top_positions(values, k=count, largest=True))


def position_of_flag(flags: Node, skipped: Node) -> Node:
    """Where in each row the flag is that has `skipped` others before it. Without one, anywhere in the row."""
    passed = running_sum(_by_blocks(build.convert(flags, dtypes.int32), "add"))
    passed = build.convert(passed, dtypes.int64)
    before = passed <= skipped
    block = count_of(before)
    left = skipped - build.reduce(build.where(before, passed, 0), "maximum", [-1])
    within = running_sum(build.convert(pick(flags, _positions_in(block)), dtypes.int64))
    return elementwise("minimum", block * _BLOCK + count_of(within <= left), flags.shape[-1] - 1)


class Level(NamedTuple):
    """The elements of each row that have one value."""

    members: Node
    size: Node
    # The weight of each, and that of all larger elements together.
    weight: Node
    above: Node


def level_reaching(rows: Node, weights: Node, is_enough: Callable[[Node], Node]) -> Level:
    """The largest value in each row of floats for which the weight of the elements at or above it is enough.

    It is found by its bits, from the highest down, in a code that orders like the floats. Equal values must have equal
    weights. If not even the whole row is enough, it is the smallest value that has any weight.
    """
    bits = 8 * rows.dtype.itemsize
    unsigned, sign = dtypes.BY_NAME[f"uint{bits}"], 1 << (bits - 1)

    def decoded(code: Node) -> Node:
        return pointwise.bitcast(build.where(code >= sign, code ^ sign, ~code), dtype=rows.dtype)

    def settled(code: Node, place: int) -> Node:
        bounds = [code + (digit << place) for digit in range(1, 1 << _BITS_PER_PASS)]
        for bound in bounds:
            code = build.where(is_enough(row_sum(build.where(rows >= decoded(bound), weights, 0))), bound, code)
        return code

    start = full(0, (*rows.shape[:-1], 1), unsigned)
    bound = decoded(functools.reduce(settled, reversed(range(0, bits, _BITS_PER_PASS)), start))
    # Two kernels may round one sum differently, which can leave the bound between elements or below them all, as NaN.
    value = build.reduce(build.where(~(rows < bound) & (weights > 0), rows, np.inf), "minimum", [-1])
    members = elementwise("equal", rows, value)
    weight = build.reduce(build.where(members, weights, 0), "maximum", [-1])
    return Level(members, count_of(members), weight, row_sum(build.where(rows > value, weights, 0)))
