"""Writing new keys or values into a cache."""

from brograph.ir import build
from brograph.ir.lengths import Length, product
from brograph.ir.node import Node
from brograph.ir.primitives import updates
from brograph.ir.primitives.elementwise import check, copy
from brograph.ir.primitives.views import gather, replace_axis
from brograph.ops.support.arguments import as_int, as_scalar
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, require_rank
from brograph.ops.support.pages import checked_table
from brograph.ops.support.positions import step_integer
from brograph.tensor.tensor import Tensor


def kv_cache_update(cache: TensorLike, new: TensorLike, offset: TensorLike, *, page_table: TensorLike = None) -> Tensor:
    """`cache`, `(..., H, capacity, D)`, with its rows from `offset` on replaced by `new`, `(..., H, n, D)`.

    `offset` is an int, or an integer tensor that broadcasts to the axes before the heads. Rows that do not fit raise
    `IndexError`. Assigned back to the `State` that `cache` came from, the result is written in place. With a
    `page_table`, `cache` is a pool of pages, as for `scaled_dot_product_attention`, or the `mT` of a state that holds
    its pages transposed. Attention over such keys gives the same bits for one query as for many.
    """
    op = "kv_cache_update"
    whole, rows = as_node(op, cache), as_node(op, new)
    if rows.dtype != whole.dtype:
        raise TypeError(f"{op}: new must have the dtype of cache, {whole.dtype}, but got {rows.dtype}")
    require_rank(op, "cache", whole, 2)
    require_rank(op, "new", rows, 2)
    if page_table is not None:
        return Tensor(_written_in_pages(op, whole, rows, offset, page_table))
    axis, capacity, count = whole.ndim - 2, whole.shape[-2], rows.shape[-2]
    rows = shaped_as(op, "new", rows, replace_axis(whole.shape, axis, count))
    last = capacity - count

    if isinstance(as_scalar(offset), int) and isinstance(last, int):
        first = as_int(op, "offset", offset)
        if not 0 <= first <= last:
            raise IndexError(_misfit(op, capacity).format(limit=last, value=first))
        return Tensor(updates.update_slice.make((whole, rows), build.axis_window(whole, axis, first, count)))
    positions = build.broadcast(_positions(op, rows, offset, capacity), rows.shape)
    return Tensor(updates.scatter(whole, positions, rows, axis=axis, combine="set"))


def _misfit(op: str, capacity: Length) -> str:
    return f"{op}: the new rows fit a cache of length {capacity} at offsets 0 to {{limit}}, but got {{value}}"


def _positions(op: str, rows: Node, offset: TensorLike, capacity: Length) -> Node:
    """Those of `rows` in their sequences, laid out to broadcast to them."""
    start, last = step_integer(op, "offset", offset, rows.shape, 3), capacity - rows.shape[-2]
    start = check(start, (start >= 0) & (start <= last), message=_misfit(op, capacity), limit=last)
    return start + build.positions(rows.shape, -2)


def _written_in_pages(op: str, pool: Node, rows: Node, offset: TensorLike, page_table: TensorLike) -> Node:
    batch, count = rows.shape[:-3], rows.shape[-2]
    table = checked_table(op, page_table, pool, batch)
    _, heads, length, depth = pool.shape
    rows = shaped_as(op, "new", rows, (*batch, heads, count, depth))
    positions = build.broadcast(_positions(op, rows, offset, table.shape[-1] * length), (*batch, 1, count, 1))
    pages = gather(build.reshape(table, (*batch, 1, table.shape[-1], 1)), positions // length, axis=len(batch) + 1)
    pages, places = pages * heads + build.positions(rows.shape, -3), positions % length
    if pool.name != "permute" or pool.attributes.axes != (0, 1, 3, 2):
        return _with_lines(pool, pages * length + places, rows, depth)
    places = (pages * depth + build.positions(rows.shape, -1)) * length + places
    # Along the tokens, the places are neighbours. The copy has the rows computed in vectors.
    return build.transpose(_with_lines(pool.operands[0], build.transpose(places), build.transpose(copy(rows)), 1))


def _with_lines(pool: Node, places: Node, values: Node, width: Length) -> Node:
    """`pool` as lines of `width` elements, with those at `places` replaced."""
    shape = (places.size, width)
    places = build.broadcast(build.reshape(places, (places.size, 1)), shape)
    lines = build.reshape(pool, (pool.size if width == 1 else product(pool.shape[:-1]), width))
    return build.reshape(
        updates.scatter(lines, places, build.reshape(values, shape), axis=0, combine="set"), pool.shape
    )
