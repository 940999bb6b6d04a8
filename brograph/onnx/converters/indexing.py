"""Ops that read or write elements by index."""

import math
from collections.abc import Callable, Sequence

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import Raw, Scalar, converts
from brograph.onnx.values import Known, along, as_count, as_tensor, checked_axis, is_float, laid_along, require_choice

_LOGICAL_REDUCTIONS = {"add": bg.logical_or, "mul": bg.logical_and, "max": bg.logical_or, "min": bg.logical_and}


def positions_along(shape: Sequence[int], axis: int) -> Tensor:
    """Each element's position on `axis`, shaped to broadcast to `shape`."""
    return laid_along(bg.arange(shape[axis]), axis, len(shape))


def _checked(indices: Tensor, length: int) -> Tensor:
    """Indices counted from the start. One that is out of range raises here, before it can alias another element."""
    return bg.take(bg.arange(length), indices)


def checked_lengths(lengths: Tensor, longest: int) -> Tensor:
    """Lengths or positions, which do not count from the end. One outside `[0, longest]` raises `IndexError`."""
    return bg.embedding(lengths, bg.arange(longest + 1)[:, None])[..., 0]


@converts("Gather")
def gather(x: Tensor, indices: Raw, *, axis: int = 0) -> Tensor:
    if isinstance(indices, Known) and not indices.ndim and not indices.is_symbolic:
        return x[along(checked_axis(axis, x.ndim), indices.array.item())]
    return bg.take(x, as_tensor(indices), axis=axis)


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    covered = x[tuple(slice(None if each == axis else length) for each, length in enumerate(indices.shape))]
    return bg.take_along_axis(covered, indices, axis=axis)


def _coordinates(indices: Tensor, x: Tensor) -> list[Tensor]:
    if not 1 <= indices.shape[-1] <= x.ndim:
        raise ValueError(f"indices of {indices.shape[-1]} coordinates cannot point into {x.ndim} axes")
    return [indices[..., axis] for axis in range(indices.shape[-1])]


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [positions_along(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return x[(*batch, *_coordinates(indices, x))]


def _accumulated(combine: Callable[..., Tensor], targets: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Both sorted by target, with the last update of each target combined with all its others.

    Each round doubles how far back an update has been combined, so `n` repeats of a target take `log2(n)` rounds.
    """
    order, position = bg.argsort(targets), bg.arange(targets.size)
    targets = bg.take(targets, order)

    def partners(reach: Tensor) -> tuple[Tensor, Tensor]:
        earlier = bg.maximum(position - reach, 0)
        return earlier, (position >= reach) & (bg.take(targets, earlier) == targets)

    def doubled(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        reach, rows = carry
        earlier, is_repeat = partners(reach)
        combined = combine(bg.take(rows, earlier, axis=0), rows)
        return reach * 2, bg.where(laid_along(is_repeat, 0, rows.ndim), combined, rows)

    first = bg.ones((), dtype=bg.int64), bg.take(updates, order, axis=0)
    return targets, bg.while_loop(lambda carry: bg.any(partners(carry[0])[1]), doubled, first)[1]


def _means(rows: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """Each row averaged with its updates. They are divided first, so that no sum overflows. Integers round down."""
    if rows.dtype == bg.bool:
        raise TypeError("bools have no mean")
    wide = bg.float64 if is_float(rows.dtype) else bg.uint64 if rows.dtype == bg.uint64 else bg.int64
    counts = bg.index_add(bg.ones(rows.shape[:1], dtype=wide), 0, targets, bg.ones(targets.shape, dtype=wide))
    counts = laid_along(counts, 0, rows.ndim)

    def total(part: Callable[..., Tensor]) -> Tensor:
        parts = part(updates.astype(wide), bg.take(counts, targets, axis=0))
        return bg.index_add(part(rows.astype(wide), counts), 0, targets, parts)

    means = total(bg.divide) if is_float(wide) else total(bg.floor_divide) + total(bg.remainder) // counts
    return means.astype(rows.dtype)


def _scatter(x: Tensor, positions: Sequence[Tensor], shape: Sequence[int], updates: Tensor, reduction: str) -> Tensor:
    """Writes `updates` where `positions`, which broadcast to `shape`, point on the leading axes of `x`."""
    require_choice("the reduction", reduction, ("none", "mean", *_LOGICAL_REDUCTIONS))
    flat = bg.zeros(shape, dtype=bg.int64)
    for length, position in zip(x.shape, positions, strict=False):
        flat = flat * length + position
    count, rest = math.prod(shape), x.shape[len(positions) :]
    rows = x.reshape((math.prod(x.shape[: len(positions)]), *rest))
    flat, updates = flat.reshape((count,)), updates.reshape((count, *rest))
    if reduction == "add" and x.dtype != bg.bool:
        return bg.index_add(rows, 0, flat, updates).reshape(x.shape)
    if reduction == "mean":
        return _means(rows, flat, updates).reshape(x.shape)
    if reduction in ("max", "min") and x.dtype != bg.bool:
        index = bg.broadcast_to(laid_along(flat, 0, rows.ndim), updates.shape)
        return bg.scatter(rows, 0, index, updates, reduce=f"a{reduction}").reshape(x.shape)
    if reduction != "none":
        combine = _LOGICAL_REDUCTIONS[reduction] if x.dtype == bg.bool else bg.multiply
        flat, updates = _accumulated(combine, flat, updates)
        updates = combine(bg.take(rows, flat, axis=0), updates)
    return bg.index_copy(rows, 0, flat, updates).reshape(x.shape)


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = checked_axis(axis, x.ndim)
    positions = [indices if each == axis else positions_along(indices.shape, each) for each in range(x.ndim)]
    return _scatter(x, list(map(_checked, positions, x.shape)), indices.shape, updates, reduction)


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    positions = list(map(_checked, _coordinates(indices, x), x.shape))
    return _scatter(x, positions, indices.shape[:-1], updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    require_choice("the mode", mode, ("linear", "circular"))
    axis = checked_axis(axis, cache.ndim)
    shape = update.shape[: axis + 1]
    positions = [positions_along(shape, each) for each in range(axis + 1)]
    if write_indices is not None:
        positions[-1] = positions[-1] + laid_along(write_indices, 0, axis + 1)
    length = cache.shape[axis]
    positions[-1] = positions[-1] % length if mode == "circular" else checked_lengths(positions[-1], length - 1)
    return _scatter(cache, positions, shape, update, "none")


@converts("OneHot")
def one_hot(indices: Tensor, depth: Scalar, values: Tensor, *, axis: int = -1) -> Tensor:
    if isinstance(depth, float | Tensor):
        depth = int(depth) if isinstance(depth, float) else as_count(depth.astype(bg.int64))
    index = bg.expand_dims(indices.astype(bg.int64), axis)
    classes = laid_along(bg.arange(depth), axis, index.ndim)
    return bg.where(bg.where(index < 0, index + depth, index) == classes, values[1], values[0])


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time = positions_along(x.shape, time_axis)
    length = laid_along(checked_lengths(lengths, x.shape[time_axis]), batch_axis, x.ndim)
    return bg.take_along_axis(x, bg.where(time < length, length - 1 - time, time), axis=time_axis)
