"""Ops that rearrange elements without reading them. Inside a kernel they cost index arithmetic, not a copy."""

from collections.abc import Sequence, Sized

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length, product
from brograph.ir.node import Node, full
from brograph.ir.primitives import reductions, running, updates
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.array.reductions import without_axes
from brograph.ops.support.arguments import (
    Axes,
    LengthLike,
    ShapeLike,
    as_axes,
    as_axis,
    as_count,
    as_length,
    as_sequence,
    as_shape,
)
from brograph.ops.support.broadcasting import aligned_to, shaped_as
from brograph.ops.support.operands import TensorLike, as_node, common_dtype, integer_node, require_rank
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor
from brograph.transforms.measures import positive_part, unsigned_length, value_now


def _flat(x: Node) -> Node:
    return build.reshape(x, [x.size])


def _wanted_length(value: LengthLike) -> Length:
    """Only a -1 that is known now stands for what is left."""
    length = as_length("reshape", "a length", value)
    return as_count("reshape", "a length", value) if isinstance(value, Tensor) and length != -1 else length


def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order. One length may be -1, which stands for what is left.

    `copy` changes nothing, since tensors are immutable.
    """
    node = as_node("reshape", x)
    wanted = [_wanted_length(length) for length in as_sequence(shape)]
    problem = f"reshape: cannot turn shape {node.shape} into {tuple(wanted)}"
    known = [length for length in wanted if length != -1]
    for length in known:
        require_at_most(0, length, f"{problem}: a length is negative")
    if len(wanted) - len(known) > 1:
        raise ValueError(f"{problem}: only one length may be -1")
    if len(known) < len(wanted):
        if product(known) == 0:
            raise ValueError(f"{problem}: -1 is ambiguous beside a length of 0")
        wanted[wanted.index(-1)] = node.size // product(known)
    require_equal(node.size, product(wanted), f"{problem}: the numbers of elements differ")
    return Tensor(build.reshape(node, wanted))


def flatten(x: TensorLike, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merges the axes from `start_axis` to `end_axis`, both included."""
    node = as_node("flatten", x)
    shape = node.shape or (1,)
    first, last = as_axis("flatten", start_axis, len(shape)), as_axis("flatten", end_axis, len(shape))
    if first > last:
        raise ValueError(f"flatten: start_axis must not come after end_axis, but got {start_axis} and {end_axis}")
    return Tensor(build.reshape(node, (*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :])))


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    node = as_node("permute_dims", x)
    order = as_axes("permute_dims", as_sequence(axes), node.ndim)
    if len(order) != node.ndim:
        raise ValueError(f"permute_dims: axes must list all {node.ndim} axes, but got {axes}")
    return Tensor(build.permute(node, order))


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Swaps the last two axes."""
    node = as_node("matrix_transpose", x)
    require_rank("matrix_transpose", "x", node, 2)
    return Tensor(build.transpose(node))


def _with_new_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def expand_dims(x: TensorLike, /, axis: int = 0) -> Tensor:
    """Inserts an axis of length 1, which becomes axis `axis` of the result."""
    node = as_node("expand_dims", x)
    return Tensor(_with_new_axis(node, as_axis("expand_dims", axis, node.ndim + 1)))


def squeeze(x: TensorLike, /, axis: int | Sequence[int]) -> Tensor:
    """Removes the given axes, which must have length 1."""
    node = as_node("squeeze", x)
    axes = as_axes("squeeze", as_sequence(axis), node.ndim)
    for each in axes:
        require_equal(node.shape[each], 1, f"squeeze: axis {each} must have length 1, but got shape {node.shape}")
    return Tensor(without_axes(node, axes))


def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """Adds leading axes and repeats those of length 1, to fill `shape`."""
    target = as_shape("broadcast_to", shape)
    return Tensor(build.broadcast(aligned_to("broadcast_to", "x", as_node("broadcast_to", x), target), target))


def flip(x: TensorLike, /, *, axis: Axes = None) -> Tensor:
    """Reverses the given axes, or all."""
    node = as_node("flip", x)
    for each in as_axes("flip", axis, node.ndim):
        node = build.narrow(node, each, node.shape[each] - 1, node.shape[each], -1)
    return Tensor(node)


def _repeated_positions(counts: Node) -> Node:
    if (known := value_now(counts)) is not None:
        as_count("repeat", "repeats", known.min(initial=0))
        return as_node("repeat", np.repeat(np.arange(known.size), known))
    padded = build.pad(counts, 0, 1, 0)
    least, total = (reductions.reduce(padded, combine=each, axes=(0,)) for each in ("minimum", "add"))
    unsigned_length(build.reshape(least, ()), "repeat: repeats must not be negative")
    length = positive_part(build.reshape(total, ()))
    # A position's source is the number of runs that end at or before it.
    ends = running.running_sum(counts, axis=0, reverse=False)
    ended = updates.scatter(full(0, (length + 1,), dtypes.int64), ends, build.full_like(ends, 1), axis=0, combine="add")
    return running.running_sum(build.narrow(ended, 0, 0, length), axis=0, reverse=False)


def repeat(x: TensorLike, repeats: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """Repeats each element in place along `axis`, or along the flattened tensor.

    With a count for each element, the result's length depends on data, as that of `nonzero` does.
    """
    node = as_node("repeat", x)
    node, axis = (_flat(node), 0) if axis is None else (node, as_axis("repeat", axis, node.ndim))
    if isinstance(repeats, Tensor | np.ndarray | list | tuple):
        counts = integer_node("repeat", "repeats", repeats)
        counts = build.broadcast(aligned_to("repeat", "repeats", counts, (node.shape[axis],)), (node.shape[axis],))
        return Tensor(select(node, _repeated_positions(build.convert(counts, dtypes.int64)), axis))
    count = as_count("repeat", "repeats", repeats)
    spaced = _with_new_axis(node, axis + 1)
    copies = build.broadcast(spaced, replace_axis(spaced.shape, axis + 1, count))
    return Tensor(build.reshape(copies, replace_axis(node.shape, axis, node.shape[axis] * count)))


def _pieces(op: str, arrays: Sequence[TensorLike]) -> list[Node]:
    if not isinstance(arrays, tuple | list):
        raise TypeError(f"{op}: needs a tuple or list of tensors, but got {type(arrays).__name__}")
    if not arrays:
        raise ValueError(f"{op}: needs at least one tensor, but got none")
    nodes = [as_node(op, each) for each in arrays]
    dtype = common_dtype(op, nodes)
    return [build.convert(node, dtype) for node in nodes]


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have. `axis=None` flattens each first."""
    pieces = _pieces("concat", arrays)
    if axis is None:
        return Tensor(build.concat([_flat(piece) for piece in pieces], 0))
    shape = pieces[0].shape
    axis = as_axis("concat", axis, len(shape))
    for number, piece in enumerate(pieces):
        if piece.ndim != len(shape):
            raise ValueError(f"concat: tensors must have the same rank, but got shapes {shape} and {piece.shape}")
        pieces[number] = shaped_as("concat", f"tensor {number}", piece, replace_axis(shape, axis, piece.shape[axis]))
    return Tensor(build.concat(pieces, axis))


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    pieces = _pieces("stack", arrays)
    shape = pieces[0].shape
    axis = as_axis("stack", axis, len(shape) + 1)
    pieces = [shaped_as("stack", f"tensor {number}", piece, shape) for number, piece in enumerate(pieces)]
    return Tensor(build.concat([_with_new_axis(piece, axis) for piece in pieces], axis))


def _equal_sizes(length: Length, size: Length) -> list[Length]:
    require_at_most(1, size, f"split: the size must be positive, but got {size}")
    count = lengths.divide_exactly(length, size)
    count = lengths.ceil_div(length, size) if count is None else count
    if not isinstance(count, int):
        raise ValueError(f"split: the number of pieces of size {size} depends on the length {length}: list their sizes")
    before_last = max(count - 1, 0)
    return [*[size] * before_last, length - size * before_last]


def split(x: TensorLike, sizes: ShapeLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Cuts `axis` into pieces of the listed lengths, or all of one length but for a shorter last."""
    node = as_node("split", x)
    axis = as_axis("split", axis, node.ndim)
    length = node.shape[axis]
    counts = list(as_shape("split", sizes))
    if not isinstance(sizes, Sized):
        counts = _equal_sizes(length, counts[0])
    require_equal(lengths.total(counts), length, f"split: sizes must add up to the length {length}, but got {counts}")
    pieces = []
    start: Length = 0
    for count in counts:
        pieces.append(Tensor(build.narrow(node, axis, start, count)))
        start += count
    return tuple(pieces)


def _diagonals(op: str, x: TensorLike) -> tuple[Node, Node]:
    """`x`, and for each element how far it lies above the main diagonal."""
    node = as_node(op, x)
    require_rank(op, "x", node, 2)
    return node, build.positions(node.shape, -1) - build.positions(node.shape, -2)


def tril(x: TensorLike, /, *, k: LengthLike = 0) -> Tensor:
    """Zeroes what lies above diagonal `k` of the last two axes."""
    node, diagonal = _diagonals("tril", x)
    return Tensor(build.where(diagonal <= as_length("tril", "k", k), node, 0))


def triu(x: TensorLike, /, *, k: LengthLike = 0) -> Tensor:
    """Zeroes what lies below diagonal `k` of the last two axes."""
    node, diagonal = _diagonals("triu", x)
    return Tensor(build.where(diagonal >= as_length("triu", "k", k), node, 0))
