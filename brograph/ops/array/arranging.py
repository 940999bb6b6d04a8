"""Ops that tile, rotate and spread tensors. Like those in `shapes`, they are views."""

from collections.abc import Sequence

from brograph.ir import build
from brograph.ir.lengths import Length, maximum
from brograph.ir.node import Node
from brograph.ir.primitives.views import replace_axis
from brograph.ops.array.reductions import without_axes
from brograph.ops.support.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_count,
    as_length,
    as_sequence,
    require_choice,
)
from brograph.ops.support.broadcasting import expand, joint_shape, restate, with_rank
from brograph.ops.support.operands import TensorLike, as_node
from brograph.tensor.tensor import Tensor


def tile(x: TensorLike, repetitions: ShapeLike, /) -> Tensor:
    """Copies of `x` side by side, as many along each axis as `repetitions` says. The two line up at the last axis."""
    node = as_node("tile", x)
    counts = tuple(as_count("tile", "a repetition", count) for count in as_sequence(repetitions))
    rank = max(node.ndim, len(counts))
    pairs = list(zip(with_rank(counts, rank), with_rank(node.shape, rank), strict=True))
    spaced = build.reshape(node, [each for _, length in pairs for each in (1, length)])
    copies = build.broadcast(spaced, tuple(each for pair in pairs for each in pair))
    return Tensor(build.reshape(copies, [count * length for count, length in pairs]))


def _rolled(x: Node, shift: Length, axis: int) -> Node:
    length = x.shape[axis]
    wrapped = 0 if length == 0 else shift % maximum(length, 1)
    if wrapped == 0:
        return x
    tail, head = build.narrow(x, axis, length - wrapped, wrapped), build.narrow(x, axis, 0, length - wrapped)
    return restate(build.concat([tail, head], axis), x.shape)


def roll(x: TensorLike, /, shift: ShapeLike, *, axis: Axes = None) -> Tensor:
    """Moves elements `shift` places on along each `axis`, or in row-major order. What leaves the end comes back in."""
    node = as_node("roll", x)
    result = build.reshape(node, [node.size]) if axis is None else node
    axes = [0] if axis is None else [as_axis("roll", each, node.ndim) for each in as_sequence(axis)]
    shifts = [as_length("roll", "shift", each) for each in as_sequence(shift)]
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll: needs one shift, or one for each axis, but got shift {shift} and axis {axis}")
    for number, each in enumerate(axes):
        result = _rolled(result, shifts[number % len(shifts)], each)
    return Tensor(build.reshape(result, node.shape))


def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Moves axes to new places. The others keep their order."""
    node = as_node("moveaxis", x)
    moved, places = (as_axes("moveaxis", as_sequence(axes), node.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: needs a destination for each source, but got {source} and {destination}")
    order = [axis for axis in range(node.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return Tensor(build.permute(node, order))


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, without that axis."""
    node = as_node("unstack", x)
    axis = as_axis("unstack", axis, node.ndim)
    length = node.shape[axis]
    if not isinstance(length, int):
        raise ValueError(f"unstack: axis {axis} must have a known length, but got shape {node.shape}")
    return tuple(Tensor(without_axes(build.narrow(node, axis, start, 1), [axis])) for start in range(length))


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    """Each tensor in the shape that they all broadcast to."""
    nodes = [as_node("broadcast_arrays", each) for each in arrays]
    shape = joint_shape("broadcast_arrays", nodes)
    return [Tensor(expand(node, shape)) for node in nodes]


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> list[Tensor]:
    """Each 1-d tensor along an axis of its own in one grid. With `"xy"` the first two axes are swapped."""
    require_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    nodes = [as_node("meshgrid", each) for each in arrays]
    if any(node.ndim != 1 for node in nodes):
        raise ValueError(f"meshgrid: tensors must be 1-d, but got shapes {[node.shape for node in nodes]}")
    axes = list(range(len(nodes)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(nodes[axis].size for axis in axes)
    return [
        Tensor(build.broadcast(build.reshape(node, replace_axis((1,) * len(shape), axis, node.size)), shape))
        for node, axis in zip(nodes, axes, strict=True)
    ]
