"""Embedding bags. Each entry of `indices` belongs to the last bag that starts at or before it."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import widened
from brograph.torch.registry import Call, converts

_MEAN, _MAX = 1, 2


def _membership(indices: Tensor, offsets: Tensor, bags: Any, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's bag, whether it counts, and how many count in each bag."""
    bag = bg.searchsorted(offsets.astype(bg.int64), bg.arange(indices.size), side="right") - 1
    counts = (bag >= 0) & (bag < bags) & (indices != padding)
    bag = bg.where(counts, bag, 0)
    return bag, counts, bg.index_add(bg.zeros((bags,), dtype=bg.int64), 0, bag, counts.astype(bg.int64))


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    factors: Tensor | None,
    _include_last: bool,
    padding: int,
    *,
    call: Call,
) -> list[Tensor]:
    """Of the other results, the backward pass below needs only where the maxima came from."""
    shape = call.shape
    bag, counts, sizes = _membership(indices, offsets, shape[0], padding)
    rows = widened(bg.embedding(indices, weight))
    others = [bg.zeros(call.shape_of(fake), dtype=bg.int64) for fake in call.fake[1:]]
    if mode != _MAX:
        rows = rows if factors is None else rows * widened(factors)[:, None]
        total = bg.index_add(bg.zeros(shape, dtype=rows.dtype), 0, bag, bg.where(counts[:, None], rows, 0))
        return [total / bg.maximum(sizes, 1)[:, None].astype(rows.dtype) if mode == _MEAN else total, *others]
    places, rows = bg.broadcast_to(bag[:, None], rows.shape), bg.where(counts[:, None], rows, -bg.inf)
    peaks = bg.scatter(bg.full(shape, -bg.inf, dtype=rows.dtype), 0, places, rows, reduce="amax")
    last = indices.size
    turns = bg.where(counts[:, None] & (rows == bg.take(peaks, bag, axis=0)), bg.arange(last)[:, None], last)
    winners = bg.take(bg.pad(indices, (0, 1)), bg.scatter(bg.full(shape, last), 0, places, turns, reduce="amin"))
    return [bg.where(sizes[:, None] > 0, peaks, 0), *others[:2], winners]


@converts("_embedding_bag_backward")
def embedding_bag_backward(
    g: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _sizes: Tensor,
    winners: Tensor,
    count: Any,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    factors: Tensor | None,
    padding: int,
) -> Tensor:
    g = widened(g)
    zeros = bg.zeros((count, g.shape[1]), dtype=g.dtype)
    bag, counts, sizes = _membership(indices, offsets, g.shape[0], padding)
    if mode == _MAX:
        return bg.scatter(zeros, 0, winners, bg.where(sizes[:, None] > 0, g, 0), reduce="sum")
    rows = bg.take(g / bg.maximum(sizes, 1)[:, None].astype(g.dtype) if mode == _MEAN else g, bag, axis=0)
    rows = rows if factors is None else rows * widened(factors)[:, None]
    if by_frequency:
        uses = bg.index_add(zeros[:, 0], 0, indices, bg.ones(indices.shape, dtype=g.dtype))
        rows = rows / bg.take(uses, indices)[:, None]
    return bg.index_add(zeros, 0, indices, bg.where(counts[:, None], rows, 0))


@converts("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    g: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, _bags: Tensor, _mode: int, padding: int
) -> Tensor:
    bag, counts, _ = _membership(indices, offsets, g.shape[0], padding)
    return bg.where(counts, (widened(bg.embedding(indices, weight)) * bg.take(widened(g), bag, axis=0)).sum(axis=1), 0)
