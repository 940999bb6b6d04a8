"""Sorting, ranking, searching and sets."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import along, at_least_1d, axis_of, line, widened
from brograph.torch.registry import converts


@converts("sort.default")
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    values = at_least_1d(widened(x))
    order = bg.argsort(values, axis=dim, descending=descending)
    return bg.take_along_axis(values, order, axis=dim).reshape(x.shape), order.reshape(x.shape)


converts("sort.stable")(lambda x, *, stable=None, dim=-1, descending=False: sort(x, dim, descending))


@converts("topk")
def topk(x: Tensor, k: Any, dim: int, largest: bool, _sorted: bool) -> list[Tensor]:
    found = bg.topk(at_least_1d(widened(x)), k, axis=dim, largest=largest)
    return [each if x.ndim else each[0] for each in found]


def _ranked(x: Tensor, rank: Any, dim: int, keep: bool) -> list[Tensor]:
    """The element of each line that has this rank, which may differ between them, and its place."""
    axis, found = axis_of(dim, x), sort(at_least_1d(x), dim)
    rank = bg.broadcast_to(bg.asarray(rank), found[0][along(axis, slice(1))].shape)
    picked = [bg.take_along_axis(each, rank, axis=axis) for each in found]
    return picked if keep and x.ndim else [bg.squeeze(each, axis) for each in picked]


converts("kthvalue")(lambda x, k, dim, keep: _ranked(x, k - 1, dim, keep))


def _counted(x: Tensor, dim: int) -> tuple[Tensor, Any]:
    """How many elements of each line are numbers, which sort before NaN, and how many there are."""
    x = at_least_1d(x)
    return (x == x).sum(axis=dim, keepdims=True), x.shape[dim]


@converts("median.dim")
def median(x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    numbers, length = _counted(x, dim)
    return _ranked(x, bg.where(numbers < length, numbers, (length - 1) // 2), dim, keep)


@converts("nanmedian.dim")
def median_of_numbers(x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return _ranked(x, bg.maximum(_counted(x, dim)[0] - 1, 0) // 2, dim, keep)


converts("median.default")(lambda x: median(line(x), 0, False)[0])
converts("nanmedian.default")(lambda x: median_of_numbers(line(x), 0, False)[0])


@converts("searchsorted")
def search(
    edges: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    edges, x = edges if sorter is None else bg.take_along_axis(edges, sorter, axis=-1), bg.asarray(x)
    dtype, side = bg.result_type(widened(edges), widened(x)), side or ("right" if right else "left")
    if edges.ndim == 1:
        return bg.searchsorted(edges.astype(dtype), x.astype(dtype), side=side)
    rows = bg.flatten(edges.astype(dtype), 0, -2), bg.flatten(x.astype(dtype), 0, -2)
    return bg.scan(lambda _, row: (None, bg.searchsorted(*row, side=side)), None, rows)[1].reshape(x.shape)


converts("bucketize")(lambda x, edges, *, out_int32=False, right=False: search(edges, x, right=right))


@converts("_unique2")
def unique(x: Tensor, _sorted: bool, with_inverse: bool, with_counts: bool) -> list[Tensor]:
    found, nothing = bg.unique_all(x), bg.zeros((0,), dtype=bg.int64)
    return [found.values, found.inverse_indices if with_inverse else nothing, found.counts if with_counts else nothing]


converts("_unique")(lambda x, is_sorted, with_inverse: unique(x, is_sorted, with_inverse, False)[:2])
