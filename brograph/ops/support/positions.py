"""From users' indices, slices and offsets to positions that are known to lie inside an axis."""

from typing import Any, NamedTuple

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, elementwise, full, labelled
from brograph.ir.primitives import views
from brograph.ir.primitives.elementwise import check
from brograph.ir.requirements import holds, is_loose, larger, require_at_most, smaller
from brograph.ops.support.arguments import as_int, as_length
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.operands import TensorLike, integer_node
from brograph.ops.support.stretching import follows_product

# The characters of a length that may still be repeated in another.
_PLAIN_LENGTH = 100


def checked_positions(op: str, indices: Node, length: Length, from_end: bool = True) -> Node:
    """Integer `indices` as `int64` positions in `[0, length)`. Any other raises `IndexError` when the graph runs."""
    # A uint64 that turns negative as an int64 is too large, and does not count from the end.
    from_end = from_end and indices.dtype in dtypes.SIGNED
    index = build.convert(indices, dtypes.int64)
    valid = (index >= (-length if from_end else 0)) & (index < length)
    message = f"{op}: index {{value}} is out of range for an axis of length {{limit}}"
    index = check(index, valid, message=labelled(message), limit=length)
    return build.where(index < 0, index + length, index) if from_end else index


def step_integer(op: str, name: str, value: TensorLike, shape: Shape, own_axes: int) -> Node:
    """An int, or one for each batch entry, laid out to broadcast to `shape`: the batch axes and `own_axes` more."""
    batch = shape[:-own_axes]
    node = aligned_to(op, name, build.convert(integer_node(op, name, value), dtypes.int64), batch)
    return build.reshape(node, node.shape + (1,) * (len(shape) - len(batch)))


def select(x: Node, positions: Node, axis: int) -> Node:
    """Replaces `axis` by the axes of `positions`, which say what to read along it."""
    row = build.reshape(positions, views.replace_axis((1,) * x.ndim, axis, positions.size))
    picked = views.gather(x, build.broadcast(row, views.replace_axis(x.shape, axis, positions.size)), axis=axis)
    return build.reshape(picked, (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))


def _from_start(index: Length, length: Length, message: str) -> Length:
    """Resolves an index that may count from the end. A symbolic one does so only if it cannot be positive."""
    if index == 0 or not lengths.at_most(index, 0):
        return index
    require_at_most(index, -1, message)
    return index + length


def single_position(op: str, index: Length, length: Length) -> Length:
    message = f"{op}: index {index} is out of range for an axis of length {length}"
    position = _from_start(index, length, message)
    try:
        require_at_most(0, position, message)
        require_at_most(position + 1, length, message)
    except ValueError as error:
        raise IndexError(*error.args) from None
    return position


class Run(NamedTuple):
    start: Length
    step: int
    length: Length


def _clamped(index: Length, length: Length, lowest: int, assumes_sign: bool, message: str) -> Length:
    """A slice's bound as a position from `lowest` to `length + lowest`.

    Only minima are used, so that the lengths of `x[:1]` and `x[1:]` add up to that of `x`.
    """
    if assumes_sign and not holds(0, index):
        small, large = (index, -1) if holds(index, 0) else (0, index)
        require_at_most(small, large, message)
    ahead = smaller(index, length + lowest)
    behind = length - smaller(-index, length - lowest)
    if holds(0, index) or holds(index, -1):
        return ahead if holds(0, index) else behind
    is_negative = lengths.minimum(lengths.maximum(-index, 0), 1)
    return larger(smaller(index + length * is_negative, length + lowest), lowest)


def resolve_slice(op: str, part: slice, x: Node, axis: int) -> Run:
    """The positions of an axis that a slice stands for.

    Ints are clamped to a known length, as in Python. Where the bound or the length is symbolic, a clamp would leave a
    shape that equals no other, so the bound is required to lie inside the axis instead, unless lengths are loose.
    """
    length = x.shape[axis]
    step = 1 if part.step is None else as_int(op, "a slice's step", part.step)
    if step == 0:
        raise ValueError(f"{op}: a slice's step must not be 0")
    lowest = 0 if step > 0 else -1
    highest = length + lowest

    def resolved(bound: Any, default: Length) -> Length:
        if bound is None:
            return default
        index = as_length(op, "a slice's bound", bound)
        message = f"{op}: the slice bound {index} lies outside an axis of length {length}"
        if isinstance(index, int) and isinstance(length, int):
            return min(max(index + length * (index < 0), lowest), length + lowest)
        if is_loose():
            # A bound that may have either sign makes a long form, which would go through the rest of a network.
            assumes_sign = not isinstance(index, int) and (len(str(length)) > _PLAIN_LENGTH or follows_product(x))
            problem = f"{op}: the slice bound {index} must count from the same end of its axis at every call"
            return _clamped(index, length, lowest, assumes_sign, problem)
        position = _from_start(index, length, message)
        require_at_most(0, position, message)
        require_at_most(position, length, message)
        return position if step > 0 else lengths.minimum(position, highest)

    start = resolved(part.start, lowest if step > 0 else highest)
    stop = resolved(part.stop, highest if step > 0 else lowest)
    span = stop - start if step > 0 else start - stop
    span = larger(span, 0) if is_loose() else span
    if lengths.at_most(span, 0):
        return Run(0, 1, 0)
    require_at_most(0, span, f"{op}: the slice from {start} to {stop} in steps of {step} ends before it starts")
    count = lengths.ceil_div(span, abs(step))
    return Run(start, 1 if count == 1 else step, count)


def checked_boundaries(op: str, name: str, value: TensorLike, length: Length, from_zero: bool) -> Node:
    """The `int64` boundaries of consecutive segments of an axis, which must not decrease or leave `[0, length]`."""
    node = integer_node(op, name, value)
    problem = f"{op}: {name} must be 1-d and not empty, but got shape {node.shape}"
    if node.ndim != 1:
        raise ValueError(problem)
    require_at_most(1, node.size, problem)
    bounds = build.convert(node, dtypes.int64)
    previous = build.pad(build.narrow(bounds, 0, 0, node.size - 1), 0, 1, 0)
    valid = (previous <= bounds) & (bounds <= length)
    if from_zero:
        valid = valid & ((build.positions(node.shape, 0) > 0) | (bounds <= 0))
    rule = "start at 0" if from_zero else "not be negative"
    message = f"{op}: {name} must {rule}, never decrease and stay at most {{limit}}, but got {{value}}"
    return check(bounds, valid, message=labelled(message), limit=length)


def boundaries_passed(bounds: Node, length: Length) -> Node:
    """For each position of an axis, how many of the ascending `bounds` are at or before it. A binary search."""
    count = bounds.size
    require_at_most(count, 2**31 - 1, f"{count} segments are too many")
    position = build.positions((length,), 0)
    passed = full(0, (length,), dtypes.int64)
    for bit in reversed(range(count.bit_length() if isinstance(count, int) else 31)):
        candidate = elementwise("minimum", passed + 2**bit, count)
        passed = build.where(views.gather(bounds, candidate - 1, axis=0) <= position, candidate, passed)
    return passed
