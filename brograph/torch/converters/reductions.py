"""Reductions, running ones, and softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import as_tensor, at_least_1d, axes_of, axis_of, computed_in, line, widened
from brograph.torch.registry import Call, converts


def _reduced(reduce: Callable[..., Tensor], x: Tensor, dims: Any = None, keep: bool = False, *, call: Call) -> Tensor:
    x = as_tensor(x, call.dtype).astype(computed_in(call.dtype))
    if call.dtype == bg.bool and reduce is bg.sum:
        reduce = bg.any
    return reduce(x, axis=axes_of(dims, x), keepdims=keep)


for _name, _reduce in {"sum": bg.sum, "mean": bg.mean, "prod": bg.prod, "amax": bg.max, "amin": bg.min}.items():
    converts(_name, f"prims::{_name}")(partial(_reduced, _reduce))
converts("max.default")(partial(_reduced, bg.max))
converts("min.default")(partial(_reduced, bg.min))


def _tested(reduce: Callable[..., Tensor], x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    # Here alone, an empty list means no axis.
    return reduce(x.astype(bg.bool), axis=() if dims == [] else axes_of(dims, x), keepdims=keep)


converts("any", "_is_any_true")(partial(_tested, bg.any))
converts("all", "_is_all_true")(partial(_tested, bg.all))


def _place(find: Callable[..., Tensor], x: Tensor, dim: int | None, keep: bool) -> Tensor:
    if dim is None or not x.ndim:
        return find(line(widened(x))).reshape([1] * x.ndim if keep else ())
    return find(widened(x), axis=dim, keepdims=keep)


converts("argmax")(partial(_place, bg.argmax))
converts("argmin")(partial(_place, bg.argmin))
converts("max.dim")(lambda *given, call: (_reduced(bg.max, *given, call=call), _place(bg.argmax, *given)))
converts("min.dim")(lambda *given, call: (_reduced(bg.min, *given, call=call), _place(bg.argmin, *given)))


@converts("var_mean.correction")
def variance_and_mean(x: Tensor, dims: Any, *, correction: Any = 1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    x, axes = widened(x), axes_of(dims, x)
    deviations = x - x.mean(axis=axes, keepdims=True)
    squares = bg.real(deviations * bg.conj(deviations)).sum(axis=axes, keepdims=keepdim)
    count = as_tensor(math.prod(x.shape[axis] for axis in axes), squares.dtype)
    return squares / bg.maximum(count - (1 if correction is None else correction), 0), x.mean(
        axis=axes, keepdims=keepdim
    )


@converts("var.correction")
def variance(x: Tensor, dims: Any, *, correction: Any = 1, keepdim: bool = False) -> Tensor:
    return variance_and_mean(x, dims, correction=correction, keepdim=keepdim)[0]


def _running(accumulate: Callable[..., Tensor], x: Tensor, dim: int, *, call: Call) -> Tensor:
    values = at_least_1d(as_tensor(x, call.dtype).astype(computed_in(call.dtype)))
    return accumulate(values, axis=dim).reshape(x.shape)


converts("cumsum")(partial(_running, bg.cumulative_sum))
converts("cumprod")(partial(_running, bg.cumulative_prod))


def _running_extreme(is_better: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The last of equals wins, and a NaN beats everything."""
    rows = bg.moveaxis(widened(at_least_1d(x)), dim, 0)

    def step(best: tuple[Tensor, Tensor], row: tuple[Tensor, Tensor]) -> Any:
        wins = (row[0] != row[0]) | is_better(row[0], best[0])
        best = bg.where(wins, row[0], best[0]), bg.where(wins, row[1], best[1])
        return best, best

    first = rows[0], bg.zeros(rows.shape[1:], dtype=bg.int64)
    values, places = bg.scan(step, first, (rows, bg.arange(rows.shape[0])))[1]
    return bg.moveaxis(values, 0, dim).reshape(x.shape), bg.moveaxis(places, 0, dim).reshape(x.shape)


converts("cummax")(partial(_running_extreme, bg.greater_equal))
converts("cummin")(partial(_running_extreme, bg.less_equal))


@converts("logcumsumexp")
def running_log_sum(x: Tensor, dim: int) -> Tensor:
    rows = bg.moveaxis(widened(at_least_1d(x)), dim, 0)
    totals = bg.scan(lambda total, row: (bg.logaddexp(total, row),) * 2, bg.full_like(rows[0], -bg.inf), rows)[1]
    return bg.moveaxis(totals, 0, dim).reshape(x.shape)


def _logits(x: Tensor, call: Call) -> Tensor:
    return widened(at_least_1d(x).astype(call.dtype))


@converts("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, _dtype: Any, *, call: Call) -> Tensor:
    return bg.softmax(_logits(x, call), axis=dim).reshape(x.shape)


@converts("_softmax", "softmax.int")
def softmax(x: Tensor, dim: int, _dtype: Any, *, call: Call) -> Tensor:
    """Unlike brograph's, it gives NaN where every entry is -inf."""
    logits = _logits(x, call)
    is_blind = bg.all(logits == -bg.inf, axis=dim, keepdims=True)
    return bg.where(is_blind, bg.nan, bg.softmax(logits, axis=dim)).reshape(x.shape)


@converts("_log_softmax", "log_softmax.int")
def log_softmax(x: Tensor, dim: int, _dtype: Any, *, call: Call) -> Tensor:
    logits, axis = _logits(x, call), axis_of(dim, x)
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return (shifted - bg.log(bg.exp(shifted).sum(axis=axis, keepdims=True))).reshape(x.shape)
