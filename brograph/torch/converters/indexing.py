"""Ops that read or write by index. Only those of `x[index]` count from the end."""

import math
from collections.abc import Sequence
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import (
    as_tensor,
    at_least_1d,
    axis_of,
    computed_in,
    is_float,
    laid_along,
    line,
    scaled,
    widened,
)
from brograph.torch.registry import Call, converts

Indices = Sequence[Tensor | None]
_MASKS = bg.bool, bg.uint8


def inside(index: Tensor, length: Any, call: Call, from_end: bool = False) -> Tensor:
    index = index.astype(bg.int64)
    valid = (index >= (-length if from_end else 0)) & (index < length)
    index = call.checked(index, valid, "index {value} is out of bounds for a dimension of size {limit}", length)
    return bg.where(index < 0, index + length, index) if from_end else index


def _covered(x: Tensor, index: Tensor, axis: int | None = None) -> tuple[slice, ...]:
    """The corner of `x` that an index reaches, on the other axes."""
    return tuple(slice(None if each == axis else length) for each, length in enumerate(index.shape[: x.ndim]))


@converts("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return bg.embedding(indices, weight)


@converts("embedding_dense_backward")
def embedding_backward(g: Tensor, indices: Tensor, count: Any, padding: Any, by_frequency: bool) -> Tensor:
    indices = line(indices)
    rows = widened(g).reshape((indices.size, g.shape[-1]))
    if by_frequency:
        uses = bg.index_add(bg.zeros((count,), dtype=rows.dtype), 0, indices, bg.ones(indices.shape, dtype=rows.dtype))
        rows = rows / bg.take(uses, indices)[:, None]
    if not isinstance(padding, int) or padding >= 0:
        rows = bg.where((indices == padding)[:, None], 0, rows)
    return bg.index_add(bg.zeros((count, g.shape[-1]), dtype=rows.dtype), 0, indices, rows)


@converts("index_select")
def index_select(x: Tensor, dim: int, index: Tensor, *, call: Call) -> Tensor:
    axis, table = axis_of(dim, x), at_least_1d(x)
    taken = bg.take(table, inside(line(index), table.shape[axis], call), axis=axis)
    return taken if x.ndim else taken[0]


@converts("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, call: Call) -> Tensor:
    axis, table, places = axis_of(dim, x), at_least_1d(x), at_least_1d(index)
    places = inside(places, table.shape[axis], call)
    return bg.take_along_axis(table[_covered(table, places, axis)], places, axis=axis).reshape(index.shape)


converts("take")(lambda x, index: bg.take(line(x), index))


def _combined(x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str | None, include_self: bool) -> Tensor:
    if reduce is None:
        return bg.scatter(x, axis, index, source)
    if reduce in ("prod", "multiply"):
        raise NotImplementedError("brograph scatters no products")
    x, source = widened(x), widened(source)
    if reduce in ("amax", "amin"):
        # Any one of an element's updates is as good a start as none.
        return bg.scatter(x if include_self else bg.scatter(x, axis, index, source), axis, index, source, reduce=reduce)
    start = x if include_self else bg.scatter(x, axis, index, bg.zeros_like(source))
    total = bg.scatter(start, axis, index, source, reduce="sum")
    if reduce != "mean":
        return total
    counts = bg.scatter(
        bg.full(x.shape, int(include_self)), axis, index, bg.ones(index.shape, dtype=bg.int64), reduce="sum"
    )
    counts = bg.maximum(counts, 1).astype(x.dtype)
    return total / counts if is_float(x.dtype) else total // counts


def _in_corner(x: Tensor, corner: Tensor) -> Tensor:
    """`x` with the first elements along each axis replaced."""
    for axis in range(x.ndim):
        if str(corner.shape[axis]) != str(x.shape[axis]):
            whole = x[(*[slice(None)] * (axis + 1), *map(slice, corner.shape[axis + 1 :]))]
            corner = bg.slice_scatter(whole, corner, axis=axis, end=corner.shape[axis])
    return corner


@converts("scatter", "scatter_reduce")
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None, *, include_self: bool = True, call: Call
) -> Tensor:
    if any(isinstance(length, int) and not length for length in index.shape):
        return x
    axis, target, index = axis_of(dim, x), at_least_1d(x), at_least_1d(index)
    source = as_tensor(source, x.dtype)
    source = source[_covered(source, index)] if source.ndim else bg.broadcast_to(source, index.shape)
    index = inside(index, target.shape[axis], call)
    corner = _combined(target[_covered(target, index, axis)], axis, index, source, reduce, include_self)
    return _in_corner(target, corner.astype(x.dtype)).reshape(x.shape)


converts("scatter_add")(lambda x, dim, index, source, *, call: scatter(x, dim, index, source, "sum", call=call))


def _by_rows(x: Tensor, dim: int, index: Tensor, call: Call, from_end: bool = False) -> tuple[Tensor, int, Tensor]:
    axis, target = axis_of(dim, x), at_least_1d(x)
    return target, axis, inside(line(index), target.shape[axis], call, from_end)


@converts("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1, call: Call) -> Tensor:
    target, axis, index = _by_rows(x, dim, index, call)
    return bg.index_add(widened(target), axis, index, scaled(widened(at_least_1d(source)), alpha)).reshape(x.shape)


@converts("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor, *, call: Call) -> Tensor:
    return bg.index_copy(*_by_rows(x, dim, index, call), at_least_1d(source)).reshape(x.shape)


@converts("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any, *, call: Call) -> Tensor:
    target, axis, index = _by_rows(x, dim, index, call, from_end=True)
    chosen = bg.index_copy(
        bg.zeros((target.shape[axis],), dtype=bg.bool), 0, index, bg.ones(index.shape, dtype=bg.bool)
    )
    return bg.where(laid_along(chosen, axis, target.ndim), as_tensor(value, x.dtype), target).reshape(x.shape)


@converts("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True, call: Call
) -> Tensor:
    (target, axis, index), source = _by_rows(x, dim, index, call), at_least_1d(source)
    index = bg.broadcast_to(laid_along(index, axis, source.ndim), source.shape)
    return _combined(target, axis, index, source, reduce, include_self).reshape(x.shape)


@converts("index", "_unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[
        tuple(
            slice(None) if each is None else each.astype(bg.bool) if each.dtype in _MASKS else each for each in indices
        )
    ]


def _without_masks(indices: Indices) -> list[Tensor | None]:
    return [
        part for each in indices for part in (bg.nonzero(each) if each is not None and each.dtype in _MASKS else [each])
    ]


@converts("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *_: Any, call: Call) -> Tensor:
    values, given = values.astype(x.dtype), [each for each in indices if each is not None]
    if len(given) == 1 and given[0].dtype in _MASKS and all(type(n) is int and n == 1 for n in values.shape):
        # One value needs no count of the places that it goes to.
        first, value = [each is None for each in indices].index(False), values.reshape(())
        mask = given[0].astype(bg.bool).reshape((*given[0].shape, *[1] * (x.ndim - first - given[0].ndim)))
        return bg.where(mask, (widened(x) + widened(value)).astype(x.dtype) if accumulate else value, x)
    indexed = {axis: each for axis, each in enumerate(_without_masks(indices)) if each is not None}
    # As in reading, the indexed axes stay where they are if they are neighbours, and otherwise go first.
    rest = [axis for axis in range(x.ndim) if axis not in indexed]
    at = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0
    order = [*rest[:at], *indexed, *rest[at:]]
    moved, flat = bg.permute_dims(x, order), bg.zeros((), dtype=bg.int64)
    for axis, each in indexed.items():
        flat = flat * x.shape[axis] + inside(each, x.shape[axis], call, from_end=True)
    before, after = moved.shape[:at], moved.shape[at + len(indexed) :]
    shape = (*before, *flat.shape, *after)
    values = bg.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)
    rows = moved.reshape((*before, math.prod(x.shape[axis] for axis in indexed), *after))
    dtype, write = (computed_in(x.dtype), bg.index_add) if accumulate else (x.dtype, bg.index_copy)
    rows = write(rows.astype(dtype), at, line(flat), values.reshape((*before, flat.size, *after)).astype(dtype))
    return bg.permute_dims(rows.reshape(moved.shape), sorted(range(x.ndim), key=order.__getitem__))


@converts("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool, *, call: Call) -> Tensor:
    return index_put(line(x), [line(index)], line(source), accumulate, call=call).reshape(x.shape)


@converts("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, call: Call) -> Tensor:
    x, mask = bg.broadcast_arrays(x, mask)
    used = bg.cumulative_sum(line(mask))
    used = call.checked(used, used <= source.size, "masked_scatter: the source has only {limit} elements", source.size)
    return bg.where(mask, bg.take(bg.pad(line(source), (1, 0)), used).reshape(x.shape), x)


@converts("masked_scatter_backward")
def masked_scatter_backward(g: Tensor, mask: Tensor, shape: Sequence[Any]) -> Tensor:
    size, mask = math.prod(shape), line(bg.broadcast_to(mask, g.shape))
    places = bg.where(mask, bg.cumulative_sum(mask), 0)
    return bg.index_copy(bg.zeros((size + 1,), dtype=g.dtype), 0, places, line(g))[1:].reshape(shape)


@converts("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = bg.broadcast_arrays(x, mask)
    return line(x)[line(mask)]


@converts("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return bg.stack(bg.nonzero(at_least_1d(x)), axis=1)[:, : x.ndim]


@converts("one_hot")
def one_hot(index: Tensor, classes: Any, *, call: Call) -> Tensor:
    if isinstance(classes, int) and classes < 0:
        classes = bg.measure(index.max() + 1)
    return inside(index, classes, call)[..., None] == bg.arange(classes)


@converts("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Any, *, call: Call) -> Tensor:
    count = bg.measure(bg.maximum(bg.pad(x.astype(bg.int64) + 1, (0, 1)).max(), least))
    terms = bg.ones(x.shape, dtype=call.dtype) if weights is None else weights.astype(call.dtype)
    return bg.index_add(bg.zeros((count,), dtype=call.dtype), 0, inside(x, count, call), terms)


@converts("histc")
def histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    values = line(widened(x) if is_float(x.dtype) else x.astype(bg.float64))
    first, last = (
        (values.min(), values.max()) if low == high else (as_tensor(each, values.dtype) for each in (low, high))
    )
    first, last = bg.where(first == last, first - 1, first), bg.where(first == last, last + 1, last)
    counts = (values >= first) & (values <= last)
    place = bg.where(counts, (values - first) * bins / (last - first), 0).astype(bg.int64)
    return bg.index_add(bg.zeros((bins,), dtype=bg.int64), 0, bg.minimum(place, bins - 1), counts.astype(bg.int64))
