"""Ops that only rearrange, and those that write through such a view."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import along, as_tensor, at_least_1d, axis_of, laid_along, line, pulled_back
from brograph.torch.registry import Call, converts

# PyTorch's way to say "to the end".
_NO_END = 2**62


def _with_copies(*names: str) -> list[str]:
    return [*names, *(f"{name}_copy" for name in names)]


@converts(*_with_copies("view", "_reshape_alias"), "_unsafe_view", "reshape", "flatten", "unflatten", "view_as")
@converts("reshape_as", "prims::reshape", "prims::collapse_view", "prims::split_dim", "prims::squeeze")
def reshape(x: Tensor, *_: Any, call: Call) -> Tensor:
    return x.reshape(call.shape)


@converts(*_with_copies("squeeze"))
def squeeze(x: Tensor, dims: Any = None, *, call: Call) -> Tensor:
    chosen = range(x.ndim) if dims is None else [axis_of(dim, x) for dim in ([dims] if isinstance(dims, int) else dims)]
    lengths = enumerate(zip(x.shape, call.fakes[0].shape, strict=True))
    return x.reshape([ours for axis, (ours, theirs) in lengths if axis not in chosen or call.hint(theirs) != 1])


converts(*_with_copies("unsqueeze"))(lambda x, dim: bg.expand_dims(x, dim))
converts(*_with_copies("permute"), "prims::transpose")(lambda x, dims: bg.permute_dims(x, [d % x.ndim for d in dims]))
converts(*_with_copies("t"))(lambda x: x.mT if x.ndim == 2 else x)
converts("flip", "prims::rev")(lambda x, dims: bg.flip(x, axis=tuple(dims)) if x.ndim else x)
converts("repeat")(lambda x, repeats: bg.tile(x, tuple(repeats)))
converts("tril")(lambda x, diagonal: bg.tril(x, k=diagonal))
converts("triu")(lambda x, diagonal: bg.triu(x, k=diagonal))


@converts(*_with_copies("transpose"))
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    swap = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return bg.permute_dims(x, [swap.get(axis, axis) for axis in range(x.ndim)])


@converts(*_with_copies("expand"), "expand_as")
def expand(x: Tensor, _: Any, *, call: Call) -> Tensor:
    return bg.broadcast_to(x, call.shape)


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[Any], dims: Sequence[int]) -> Tensor:
    lengths = dict(zip(dims, x.shape, strict=True))
    return bg.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _run(start: Any, end: Any, step: Any) -> slice:
    return slice(start, None if isinstance(end, int) and end >= _NO_END else end, step)


@converts(*_with_copies("slice"))
def slice_(x: Tensor, dim: int, start: Any, end: Any, step: Any, *, call: Call) -> Tensor:
    axis = axis_of(dim, x)
    with bg.loose_lengths():
        part = x[along(axis, _run(start, end, step))]
    try:
        # PyTorch's form of the length, which knows its guards, is the one that later ops will meet.
        length = call.shape[axis]
    except NotImplementedError:
        return part
    return part[along(axis, slice(length))] if isinstance(part.shape[axis], bg.Dim) else part


@converts("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    run = _run(start, end, step)
    with bg.loose_lengths():
        return bg.slice_scatter(x, source.astype(x.dtype), axis=dim, start=run.start, end=run.stop, step=step)


@converts("slice_backward")
def slice_backward(g: Tensor, shape: Sequence[Any], dim: int, start: Any, end: Any, step: Any) -> Tensor:
    axis, length = axis_of(dim, g), shape[dim]
    if step != 1 or not isinstance(start, int):
        return slice_scatter(bg.zeros(shape, dtype=g.dtype), g, dim, start, end, step)
    before = bg.minimum(start, length - g.shape[axis]) if start >= 0 else bg.maximum(length + start, 0)
    return bg.pad(g, [*[0, 0] * (g.ndim - 1 - axis), before, length - before - g.shape[axis]])


@converts(*_with_copies("select"))
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    # As a tensor, a length may have either sign.
    return x[along(axis_of(dim, x), bg.asarray(index) if isinstance(index, bg.Dim) else index)]


@converts("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    row = bg.expand_dims(source.astype(x.dtype), axis_of(dim, x))
    if isinstance(index, bg.Dim):
        return bg.index_copy(x, dim, bg.asarray(index)[None], row)
    return bg.slice_scatter(x, row, axis=dim, start=index, end=index + 1 or None)


@converts("select_backward")
def select_backward(g: Tensor, shape: Sequence[Any], dim: int, index: Any) -> Tensor:
    axis, place = dim % len(shape), bg.arange(shape[dim])
    is_chosen = (place == index) | (place == index + shape[dim])
    return bg.where(laid_along(is_chosen, axis, len(shape)), bg.expand_dims(g, axis), 0)


@converts("cat", "prims::cat")
def concatenate(tensors: Sequence[Tensor], dim: int, *, call: Call) -> Tensor:
    # An empty line may stand beside tensors of any rank.
    return bg.concat([as_tensor(each, call.dtype) for each in tensors if each.ndim == call.fake.ndim], axis=dim)


converts("stack")(lambda tensors, dim, *, call: bg.stack([as_tensor(each, call.dtype) for each in tensors], axis=dim))
converts(*_with_copies("unbind"))(lambda x, dim: list(bg.unstack(x, axis=dim)))


@converts(*_with_copies("split", "split_with_sizes"), "unsafe_split", "unsafe_split_with_sizes", "chunk")
def split(x: Tensor, _sizes: Any, dim: int, *, call: Call) -> list[Tensor]:
    ends = itertools.accumulate((call.shape_of(part)[dim] for part in call.fake), initial=0)
    return [x[along(axis_of(dim, x), slice(*pair))] for pair in itertools.pairwise(ends)]


@converts("roll")
def roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    return bg.roll(x, tuple(shifts), axis=tuple(dims)) if dims else bg.roll(x, shifts[0])


@converts("constant_pad_nd")
def pad_with_constant(x: Tensor, widths: Sequence[Any], value: Any) -> Tensor:
    if not bg.isdtype(x.dtype, "real floating"):
        value = bool(value) if x.dtype == bg.bool else value if x.dtype == bg.complex64 else int(value)
    return bg.pad(x, widths, value=value) if widths else x


def _pad_from_edges(mode: str, x: Tensor, widths: Sequence[Any]) -> Tensor:
    if any(isinstance(each, int) and each < 0 for each in widths):
        raise NotImplementedError("PyTorch pads before it crops")
    return bg.pad(x, widths, mode=mode)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    converts(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad_from_edges, _mode))


@converts(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def replication_backward(g: Tensor, x: Tensor, widths: Sequence[Any]) -> Tensor:
    return pulled_back(lambda x: _pad_from_edges("replicate", x, widths), g, x)[0]


@converts(*_with_copies("unfold"))
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis, values = axis_of(dim, x), at_least_1d(x)
    places = bg.arange((values.shape[axis] - size) // step + 1)[:, None] * step + bg.arange(size)
    windows = bg.moveaxis(bg.take(values, places, axis=axis), axis + 1, -1)
    return windows if x.ndim else windows[0]


@converts(*_with_copies("diagonal"))
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = bg.moveaxis(x, (first, second), (-2, -1))
    rows, columns = x.shape[-2:]
    count = bg.maximum(bg.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    places = bg.arange(count) * (columns + 1) + (offset if offset > 0 else -offset * columns)
    return bg.take(bg.flatten(x, -2), places, axis=-1)


def _written_through(view: Callable[[Tensor], Tensor], x: Tensor, source: Tensor) -> Tensor:
    places = view(bg.arange(x.size).reshape(x.shape))
    values = bg.broadcast_to(source.astype(x.dtype), places.shape)
    return bg.index_copy(line(x), 0, line(places), line(values)).reshape(x.shape)


@converts("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, *where: int) -> Tensor:
    return _written_through(lambda places: diagonal(places, *where), x, source)


def _places(shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    terms = (
        laid_along(bg.arange(n) * step, axis, len(shape))
        for axis, (n, step) in enumerate(zip(shape, strides, strict=True))
    )
    return sum(terms, bg.full((), offset, dtype=bg.int64))


def _strided_places(size: Any, origin: Any, geometry: Sequence[Any], call: Call) -> Tensor:
    """Where a view of memory lies in a line of `size` elements, which starts at the offset `origin`."""
    shape, strides, offset = geometry
    offset = (call.fakes[0].storage_offset() if offset is None else call.fakes[-1]) - origin
    reach = sum((call.hint(n) - 1) * call.hint(step) for n, step in zip(*call.fakes[-3:-1], strict=True))
    if call.hint(offset) < 0 or (isinstance(size, int) and call.hint(offset) + reach >= size):
        raise NotImplementedError("it reads memory outside its input")
    return _places(shape, strides, call.length_of(offset))


@converts(*_with_copies("as_strided"), "prims::as_strided")
def as_strided(_: Tensor, *geometry: Any, call: Call) -> Tensor:
    values, origin = call.storage()
    return bg.take(values, _strided_places(values.size, origin, geometry, call))


@converts("as_strided_scatter", "prims::as_strided_scatter")
def as_strided_scatter(x: Tensor, source: Tensor, *geometry: Any, call: Call) -> Tensor:
    (values, origin), fake = call.storage(), call.fakes[0]
    places = _strided_places(values.size, origin, geometry, call)
    values = bg.index_copy(values, 0, line(places), line(source.astype(x.dtype)))
    own = _places(x.shape, list(map(call.length_of, fake.stride())), call.length_of(fake.storage_offset() - origin))
    return bg.take(values, own)


@converts("repeat_interleave.Tensor")
def repeat_positions(repeats: Tensor, *, output_size: Any = None, call: Call) -> Tensor:
    repeats = call.checked(repeats, repeats >= 0, "repeat_interleave: a count cannot be {value}")
    if output_size is None:
        return bg.repeat(bg.arange(math.prod(repeats.shape)), line(repeats))
    return bg.searchsorted(bg.cumulative_sum(line(repeats)), bg.arange(output_size), side="right")
