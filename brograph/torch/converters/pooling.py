"""Pools. One of a volume is a pool of its planes, and then one along them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import per_axis, pulled_back, widened
from brograph.torch.registry import Call, converts

Ints = Sequence[int]


def _as_planes(x: Tensor) -> Tensor:
    """`(..., H, W)` as images."""
    return x if x.ndim == 4 else x.reshape((1, math.prod(x.shape[:-2]), *x.shape[-2:]))


def _as_columns(x: Tensor) -> Tensor:
    """`(..., D, H, W)` as images whose rows are the planes."""
    return x.reshape((1, math.prod(x.shape[:-3]), x.shape[-3], x.shape[-2] * x.shape[-1]))


def _from_planes(y: Tensor, like: Tensor) -> Tensor:
    return y.reshape((*like.shape[:-2], *y.shape[-2:]))


def _from_columns(y: Tensor, like: Tensor) -> Tensor:
    return y.reshape((*like.shape[:-3], y.shape[2], *like.shape[-2:]))


def _steps(rank: int, size: Ints, stride: Ints, padding: Ints, *dilation: Ints) -> dict[str, list[int]]:
    given = zip(
        ("kernel_size", "stride", "padding", "dilation"), (size, stride or size, padding, *dilation), strict=False
    )
    return {name: per_axis(each, rank) for name, each in given}


def _across(steps: dict[str, list[int]]) -> dict[str, Any]:
    return {name: each[-2:] for name, each in steps.items()}


def _through(steps: dict[str, list[int]]) -> dict[str, Any]:
    return {name: (each[0], int(name != "padding")) for name, each in steps.items()}


def _max_pool(
    rank: int, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
) -> list[Tensor]:
    steps, pool = (
        _steps(rank, size, stride, padding, dilation),
        partial(bg.max_pool2d, ceil_mode=ceil, return_indices=True),
    )
    peaks, places = (_from_planes(each, x) for each in pool(_as_planes(x), **_across(steps)))
    if rank == 2:
        return [peaks, places]
    highest, rows = pool(_as_columns(peaks), **_through(steps))
    planes = _from_columns(rows // (peaks.shape[-2] * peaks.shape[-1]), peaks)
    return [
        _from_columns(highest, peaks),
        planes * (x.shape[-2] * x.shape[-1]) + bg.take_along_axis(places, planes, axis=-3),
    ]


def _average_pool(
    rank: int, x: Tensor, size: Ints, stride: Ints, padding: Ints, ceil: bool, with_padding: bool, divisor: int | None
) -> Tensor:
    steps, x = _steps(rank, size, stride, padding), widened(x)

    def means(x: Tensor, with_padding: bool) -> Tensor:
        pool = partial(bg.avg_pool2d, ceil_mode=ceil, count_include_pad=with_padding)
        y = _from_planes(pool(_as_planes(x), **_across(steps)), x)
        return y if rank == 2 else _from_columns(pool(_as_columns(y), **_through(steps)), y)

    if divisor is None:
        return means(x, with_padding)
    y = means(x, False)
    for axis, (size_, step, pad) in enumerate(zip(*steps.values(), strict=True), -rank):
        start = bg.arange(y.shape[axis]) * step - pad
        cells = bg.minimum(start + size_, x.shape[axis]) - bg.maximum(start, 0)
        y = y * cells.astype(y.dtype).reshape((cells.size, *[1] * (-1 - axis)))
    return y / divisor


def _adaptive_average(rank: int, x: Tensor, size: Sequence[Any]) -> Tensor:
    y = _from_planes(bg.adaptive_avg_pool2d(_as_planes(widened(x)), tuple(size[-2:])), x)
    return y if rank == 2 else _from_columns(bg.adaptive_avg_pool2d(_as_columns(y), (size[0], None)), y)


def _adaptive_max(rank: int, x: Tensor, size: Sequence[Any]) -> list[Tensor]:
    """The last axis first, so that the first of equals in row-major order wins."""
    places = bg.broadcast_to(bg.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape)
    for axis, count in reversed(list(enumerate(size, x.ndim - rank))):
        length, window = x.shape[axis], bg.arange(count)[:, None]
        # A window that is shorter than the longest repeats its last cell.
        cells = window * length // count + bg.arange(bg.minimum(-(-length // count) + 1, length))
        cells = bg.minimum(cells, ((window + 1) * length - 1) // count)
        x, places = (bg.take(each, cells, axis=axis) for each in (x, places))
        winners = bg.argmax(x, axis=axis + 1, keepdims=True)
        x, places = (bg.squeeze(bg.take_along_axis(each, winners, axis=axis + 1), axis + 1) for each in (x, places))
    return [x, places]


def _to_winners(rank: int, g: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """The last of the settings has their places."""
    zeros, g = bg.flatten(bg.zeros_like(widened(x)), -rank), bg.flatten(widened(g), -rank)
    return bg.scatter(zeros, -1, bg.flatten(settings[-1], -rank), g, reduce="sum").reshape(x.shape)


def _backward(pool: Callable[..., Tensor], g: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return pulled_back(lambda x: pool(x, *settings), widened(g), widened(x))[0]


def _adaptive_backward(rank: int, g: Tensor, x: Tensor) -> Tensor:
    return _backward(partial(_adaptive_average, rank), g, x, g.shape[-rank:])


@converts("max_pool2d_with_indices_backward")
def max_pool_backward(g: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """brograph's own rule keeps the channels where they are."""
    return _backward(lambda x: _max_pool(2, x, *settings[:-1])[0], g, x)


def _unpool(rank: int, x: Tensor, places: Tensor, *_: Any, call: Call) -> Tensor:
    zeros, places = bg.flatten(bg.zeros(call.shape, dtype=x.dtype), -rank), bg.flatten(places, -rank)
    places = call.checked(places, places >= 0, "max_unpool: the index {value} is negative")
    return bg.scatter(zeros, -1, places, bg.flatten(x, -rank)).reshape(call.shape)


converts("max_pool3d_with_indices_backward")(partial(_to_winners, 3))
for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"max_unpool{_rank}d")(partial(_unpool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    converts(f"avg_pool{_rank}d_backward")(partial(_backward, partial(_average_pool, _rank)))
    converts(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average, _rank))
    converts(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_backward, _rank))
    converts(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max, _rank))
    converts(f"adaptive_max_pool{_rank}d_backward", f"fractional_max_pool{_rank}d_backward")(
        partial(_to_winners, _rank)
    )
