"""Sorting, searching what is sorted, and sets. NaN comes after every number, and the two zeros are equal."""

from typing import NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import elementwise as pointwise, leaves, reductions, running, updates, views
from brograph.ir.primitives.complex import parts
from brograph.ir.requirements import require_at_most
from brograph.ops.array.elementwise import comparison_dtype
from brograph.ops.support.arguments import as_axis, require_choice
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, as_operand, common_dtype, computable, integer_node
from brograph.ops.support.positions import checked_positions, select
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.measures import true_positions, value_now

# A search takes a step for each bit of the length, and a symbolic length is required to have no more than these.
_SYMBOLIC_BITS = 31


def _order(x: Node, axis: int, descending: bool) -> Node:
    rows = build.move_axis(build.widen(x), axis, -1)
    return build.move_axis(reductions.top_positions(rows, k=x.shape[axis], largest=bool(descending)), -1, axis)


def argsort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `axis`. Equal elements keep their order, whatever `stable` is."""
    node = as_node("argsort", x)
    return Tensor(_order(node, as_axis("argsort", axis, node.ndim), descending))


def sort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` with `axis` sorted. Equal elements keep their order, whatever `stable` is."""
    node = as_node("sort", x)
    axis = as_axis("sort", axis, node.ndim)
    return Tensor(views.gather(node, _order(node, axis, descending), axis=axis))


def _sorts_before(first: Node, second: Node) -> Node:
    if first.dtype not in dtypes.FLOATS:
        return first < second
    return pointwise.equal(first, first) & ~(second <= first)


def searchsorted(x1: TensorLike, x2: TensorLike, /, *, side: str = "left", sorter: TensorLike = None) -> Tensor:
    """Where each element of `x2` would go in the ascending 1-d `x1`, or in `x1[sorter]`: on that `side` of equals."""
    op = "searchsorted"
    require_choice(op, "side", side, ("left", "right"))
    operands = [table := as_node(op, x1), as_operand(op, x2)]
    if table.ndim != 1:
        raise ValueError(f"{op}: x1 must be 1-d, but got shape {table.shape}")
    dtype, length = comparison_dtype(common_dtype(op, operands), operands), table.size
    table, wanted = (computable(op, operand, dtype) for operand in operands)
    if sorter is not None:
        order = shaped_as(op, "sorter", integer_node(op, "sorter", sorter), table.shape)
        table = select(table, checked_positions(op, order, length), 0)
    steps = length.bit_length() if isinstance(length, int) else _SYMBOLIC_BITS
    require_at_most(length, 2**steps - 1, f"{op}: x1 is too long, with {length} elements")
    passed = full(0, wanted.shape, dtypes.int64)
    for bit in reversed(range(steps)):
        candidate = elementwise("minimum", passed + 2**bit, length)
        found = select(table, candidate - 1, 0)
        passes = _sorts_before(found, wanted) if side == "left" else ~_sorts_before(wanted, found)
        passed = build.where(passes, candidate, passed)
    return Tensor(passed)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(op: str, x: TensorLike) -> UniqueAll:
    node = as_node(op, x)
    if (known := value_now(node)) is not None:
        _, *arrays = np.unique_all(known.astype(dtypes.computed_in(node.dtype), copy=False))
        indices, *others = (asarray(each, dtype=dtypes.int64) for each in arrays)
        return UniqueAll(Tensor(select(build.reshape(node, [node.size]), indices._node, 0)), indices, *others)
    flat, length = build.reshape(node, [node.size]), node.size
    # Complex numbers are in the order of their real parts, and then of the others.
    last, *keys = parts(flat)[::-1] if flat.dtype == dtypes.complex64 else [build.widen(flat)]
    order, is_first = _order(last, 0, descending=False), build.positions((length,), 0) < 1
    for key in keys:
        order = select(order, _order(select(key, order, 0), 0, descending=False), 0)
    for ranked in (select(key, order, 0) for key in (last, *keys)):
        is_first = ~elementwise("equal", ranked, build.narrow(build.pad(ranked, 0, 1, 0), 0, 0, length)) | is_first
    starts = true_positions(is_first)
    ends = build.narrow(build.concat([starts, full(length, (1,), dtypes.int64)], 0), 0, 1, starts.size)
    numbers = running.running_sum(build.convert(is_first, dtypes.int64), axis=0, reverse=False) - 1
    inverse = updates.scatter(leaves.empty(shape=(length,), dtype=dtypes.int64), order, numbers, axis=0, combine="set")
    # The sort keeps equal elements in their order.
    first = select(order, starts, 0)
    found = select(flat, first, 0), first, build.reshape(inverse, node.shape), ends - starts
    return UniqueAll(*map(Tensor, found))


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The distinct values, ascending; where each first occurs in the flattened `x`; which each element is; how many.

    Every NaN is distinct. How many there are depends on data, as with `nonzero`.
    """
    return _unique("unique_all", x)


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike, /) -> Tensor:
    """The `values` of `unique_all`."""
    return _unique("unique_values", x).values
