"""Ops that read or replace elements by index. An index may count from the end; one out of range raises `IndexError`."""

from brograph.ir import build, dtypes
from brograph.ir.lengths import Shape
from brograph.ir.node import Node
from brograph.ir.primitives import updates, views
from brograph.ir.primitives.views import replace_axis
from brograph.ops.array.quantized import rows_at
from brograph.ops.support.arguments import LengthLike, as_axis, as_int, as_length, as_scalar, require_choice
from brograph.ops.support.broadcasting import common_shape, expand, shaped_as
from brograph.ops.support.operands import TensorLike, as_node, integer_node, parameter, require_rank, rounded
from brograph.ops.support.positions import checked_positions, resolve_slice, select
from brograph.tensor.dim import Dim, wrap_length
from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.measures import true_indices

_COMBINE = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """Replaces `axis` by the axes of `indices`. It may be left out for a 1-d `x`."""
    node = as_node("take", x)
    if axis is None and node.ndim != 1:
        raise ValueError(f"take: axis may be left out only for a 1-d tensor, but got shape {node.shape}")
    axis = 0 if axis is None else as_axis("take", axis, node.ndim)
    positions = checked_positions("take", integer_node("take", "indices", indices), node.shape[axis])
    return Tensor(select(node, positions, axis))


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Reads, for each element of `indices`, that index of `axis`. The other axes broadcast."""
    op = "take_along_axis"
    node, index = as_node(op, x), integer_node(op, "indices", indices)
    if node.ndim != index.ndim:
        raise ValueError(f"{op}: x and indices must have the same rank, but got shapes {node.shape} and {index.shape}")
    axis = as_axis(op, axis, node.ndim)
    others = common_shape(op, [replace_axis(each.shape, axis, 1) for each in (node, index)], "the other axes")
    table, positions = (
        expand(each, replace_axis(others, axis, each.shape[axis]))
        for each in (node, checked_positions(op, index, node.shape[axis]))
    )
    return Tensor(views.gather(table, positions, axis=axis))


def embedding(indices: TensorLike, weight: TensorLike) -> Tensor:
    """The rows of the `(V, D)` matrix `weight` at `indices`, which must lie in `[0, V)`. It may be quantised."""
    index = integer_node("embedding", "indices", indices)
    table = weight if isinstance(weight, QuantizedTensor) else as_node("embedding", weight)
    if table.ndim != 2:
        raise ValueError(f"embedding: weight must be 2-d, but got shape {table.shape}")
    positions = checked_positions("embedding", index, table.shape[0], from_end=False)
    return Tensor(select(table, positions, 0) if isinstance(table, Node) else rows_at(table, positions))


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """The indices of the elements that are not zero, one tensor for each axis.

    Their length depends on data. Under `jit` and `compile` it is a new symbolic one, and elsewhere `x` is realized.
    """
    node = as_node("nonzero", x)
    require_rank("nonzero", "x", node, 1)
    return tuple(map(Tensor, true_indices(Tensor(node).astype(dtypes.bool_)._node)))


def measure(count: TensorLike, /) -> int | Dim:
    """The value of a 0-d integer tensor, for arithmetic on lengths. It is symbolic if only a run can tell it."""
    return wrap_length(as_length("measure", "count", asarray(count)))


def _source(op: str, x: Node, source: TensorLike, shape: Shape) -> Node:
    node = as_node(op, source)
    if node.dtype != x.dtype:
        raise TypeError(f"{op}: source must have the dtype of x, {x.dtype}, but got {node.dtype}")
    return shaped_as(op, "source", node, shape)


def _scatter_operands(op: str, x: Node, axis: int, index: TensorLike, source: TensorLike) -> tuple[Node, Node]:
    """The position for each element of the source, and the source."""
    indices = integer_node(op, "index", index)
    if indices.ndim != 1:
        raise ValueError(f"{op}: index must be 1-d, but got shape {indices.shape}")
    values = _source(op, x, source, replace_axis(x.shape, axis, indices.size))
    row = build.reshape(checked_positions(op, indices, x.shape[axis]), replace_axis((1,) * x.ndim, axis, indices.size))
    return build.broadcast(row, values.shape), values


def index_add(x: TensorLike, axis: int, index: TensorLike, source: TensorLike, *, alpha: float = 1) -> Tensor:
    """`x` with `alpha` times slice `m` of `source` added to slice `index[m]` of `axis`. Repeats accumulate."""
    node = as_node("index_add", x)
    if node.dtype == dtypes.bool_:
        raise TypeError("index_add: x must be an integer or float tensor, but got bool")
    if node.dtype in dtypes.INTEGERS:
        alpha = as_int("index_add", f"alpha for {node.dtype} tensors", alpha)
    axis = as_axis("index_add", axis, node.ndim)
    positions, values = _scatter_operands("index_add", node, axis, index, source)
    values = build.widen(values)
    if as_scalar(alpha) != 1:
        values = values * parameter("index_add", "alpha", alpha, values.dtype)
    return rounded(updates.scatter(build.widen(node), positions, values, axis=axis, combine="add"), node.dtype)


def index_copy(x: TensorLike, axis: int, index: TensorLike, source: TensorLike) -> Tensor:
    """`x` with slice `index[m]` of `axis` replaced by slice `m` of `source`. The last of repeats wins."""
    node = as_node("index_copy", x)
    axis = as_axis("index_copy", axis, node.ndim)
    positions, values = _scatter_operands("index_copy", node, axis, index, source)
    return Tensor(updates.scatter(node, positions, values, axis=axis, combine="set"))


def scatter(x: TensorLike, axis: int, index: TensorLike, source: TensorLike, *, reduce: str | None = None) -> Tensor:
    """The inverse of `take_along_axis`: `x` with each element of `source` put where `index` says along `axis`.

    `index` and `source` have one shape, which on the other axes is that of `x`. The last of repeats wins, unless
    `reduce` is "sum", "amax" or "amin", which combine them all with the element of `x`.
    """
    op = "scatter"
    node, indices = as_node(op, x), integer_node(op, "index", index)
    axis = as_axis(op, axis, node.ndim)
    if reduce is not None:
        require_choice(op, "reduce", reduce, _COMBINE)
        if node.dtype in (dtypes.bool_, dtypes.complex64):
            raise TypeError(f"{op}: reduce needs an integer or float tensor, but got {node.dtype}")
    if indices.ndim != node.ndim:
        raise ValueError(f"{op}: x and index must have the same rank, but got shapes {node.shape} and {indices.shape}")
    shape = replace_axis(node.shape, axis, indices.shape[axis])
    positions = checked_positions(op, shaped_as(op, "index", indices, shape), node.shape[axis])
    values = _source(op, node, source, shape)
    if reduce is None:
        return Tensor(updates.scatter(node, positions, values, axis=axis, combine="set"))
    combined = updates.scatter(build.widen(node), positions, build.widen(values), axis=axis, combine=_COMBINE[reduce])
    return rounded(combined, node.dtype)


def slice_scatter(
    x: TensorLike,
    source: TensorLike,
    *,
    axis: int = 0,
    start: LengthLike | None = None,
    end: LengthLike | None = None,
    step: int = 1,
) -> Tensor:
    """`x` with the slice `start:end:step` of `axis` replaced by `source`."""
    op = "slice_scatter"
    node = as_node(op, x)
    axis = as_axis(op, axis, node.ndim)
    if as_int(op, "step", step) < 1:
        raise ValueError(f"{op}: step must be positive, but got {step}")
    run = resolve_slice(op, slice(start, end, step), node, axis)
    window = build.axis_window(node, axis, run.start, run.length, run.step)
    return Tensor(updates.update_slice.make((node, _source(op, node, source, window.shape)), window))
