"""Writing new keys or values into a cache."""

from brograph.ir import build
from brograph.ir.primitives import updates
from brograph.ir.primitives.elementwise import check
from brograph.ir.primitives.views import replace_axis
from brograph.ops.support.arguments import as_int, as_scalar
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, require_rank
from brograph.ops.support.positions import step_integer
from brograph.tensor.tensor import Tensor


def kv_cache_update(cache: TensorLike, new: TensorLike, offset: TensorLike) -> Tensor:
    """`cache`, `(..., H, capacity, D)`, with its rows from `offset` on replaced by `new`, `(..., H, n, D)`.

    `offset` is an int, or an integer tensor that broadcasts to the axes before the heads. Rows that do not fit raise
    `IndexError`. Assigned back to the `State` that `cache` came from, the result is written in place.
    """
    op = "kv_cache_update"
    whole, rows = as_node(op, cache), as_node(op, new)
    if rows.dtype != whole.dtype:
        raise TypeError(f"{op}: new must have the dtype of cache, {whole.dtype}, but got {rows.dtype}")
    require_rank(op, "cache", whole, 2)
    require_rank(op, "new", rows, 2)
    axis, capacity, count = whole.ndim - 2, whole.shape[-2], rows.shape[-2]
    rows = shaped_as(op, "new", rows, replace_axis(whole.shape, axis, count))
    last = capacity - count
    problem = f"{op}: the new rows fit a cache of length {capacity} at offsets 0 to {{limit}}, but got {{value}}"

    if isinstance(as_scalar(offset), int) and isinstance(last, int):
        first = as_int(op, "offset", offset)
        if not 0 <= first <= last:
            raise IndexError(problem.format(limit=last, value=first))
        return Tensor(updates.update_slice.make((whole, rows), build.axis_window(whole, axis, first, count)))
    start = step_integer(op, "offset", offset, rows.shape, 3)
    start = check(start, (start >= 0) & (start <= last), message=problem, limit=last)
    positions = build.broadcast(start + build.positions(rows.shape, axis), rows.shape)
    return Tensor(updates.scatter(whole, positions, rows, axis=axis, combine="set"))
