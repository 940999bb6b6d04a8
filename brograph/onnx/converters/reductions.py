"""Reductions, running totals, rankings and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.indexing import positions_along
from brograph.onnx.converters.shapes import flatten
from brograph.onnx.registry import Call, Count, Number, Numbers, converts
from brograph.onnx.values import along, checked_axis, is_float, is_int, widened


def extreme_value(dtype: np.dtype[Any], largest: bool) -> Any:
    if dtype == bg.bool:
        return largest
    if is_float(dtype):
        return math.inf if largest else -math.inf
    return np.iinfo(dtype).max if largest else np.iinfo(dtype).min


def _extreme(function: Callable[..., Tensor], of_nothing_is_largest: bool) -> Callable[..., Tensor]:
    def reduce(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
        if not any(is_int(x.shape[each], 0) for each in axis):
            return function(x, axis=axis, keepdims=keepdims)
        shape = bg.any(x, axis=axis, keepdims=keepdims).shape
        return bg.full(shape, extreme_value(x.dtype, of_nothing_is_largest), dtype=x.dtype)

    return reduce


_max = _extreme(bg.max, False)


def _log_sum_exp(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    peak = bg.stop_gradient(_max(x, axis=axis, keepdims=True))
    peak = bg.where(bg.isfinite(peak), peak, 0)
    result = bg.log(bg.sum(bg.exp(x - peak), axis=axis, keepdims=True)) + peak
    return result if keepdims else bg.squeeze(result, axis)


def euclidean_norm(x: Tensor, **options: Any) -> Tensor:
    """Its gradient at zeros is 0."""
    total = bg.sum(x * x, **options)
    return bg.where(total == 0, 0, bg.sqrt(bg.where(total == 0, 1, total)))


def _mean(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    """That of nothing is 0, as in ONNX Runtime."""
    count, mean = math.prod(x.shape[each] for each in axis), bg.mean(x, axis=axis, keepdims=keepdims)
    return mean if isinstance(count, int) and count else bg.where(bg.asarray(count) == 0, 0, mean)


def _reduction(function: Callable[..., Tensor], fractional: bool) -> Callable[..., Tensor]:
    def convert(x: Tensor, axes: Numbers = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        axis = {checked_axis(each, x.ndim) for each in axes or (() if noop_with_empty_axes else range(x.ndim))}
        wide = widened(x) if is_float(x.dtype) else x.astype(bg.float64) if fractional else x
        return function(wide, axis=tuple(sorted(axis)), keepdims=bool(keepdims)).astype(x.dtype)

    return convert


_WHOLE: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": bg.sum,
    "ReduceProd": bg.prod,
    "ReduceMax": _max,
    "ReduceMin": _extreme(bg.min, True),
    "ReduceL1": lambda x, **options: bg.sum(abs(x), **options),
    "ReduceSumSquare": lambda x, **options: bg.sum(x * x, **options),
}
_FRACTIONAL: dict[str, Callable[..., Tensor]] = {
    "ReduceMean": _mean,
    "ReduceL2": euclidean_norm,
    "ReduceLogSum": lambda x, **options: bg.log(bg.sum(x, **options)),
    "ReduceLogSumExp": _log_sum_exp,
}
for _op, _function in (_WHOLE | _FRACTIONAL).items():
    converts(_op)(_reduction(_function, _op in _FRACTIONAL))


@converts("ArgMax", "ArgMin")
def position(x: Tensor, *, call: Call, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    find = bg.argmax if call.node.op == "ArgMax" else bg.argmin
    if not select_last_index:
        return find(x, axis=axis, keepdims=bool(keepdims))
    return (x.shape[axis] - 1) - find(bg.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))


@converts("TopK")
def top_k(x: Tensor, k: Count, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    return bg.topk(x, k, axis=axis, largest=bool(largest))


@converts("CumSum", "CumProd")
def cumulative(x: Tensor, axis: Number, *, call: Call, exclusive: int = 0, reverse: int = 0) -> Tensor:
    accumulate = bg.cumulative_sum if call.node.op == "CumSum" else bg.cumulative_prod
    axis = checked_axis(axis, x.ndim)
    totals = accumulate(bg.flip(x, axis=axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
    totals = totals[along(axis, slice(x.shape[axis]))].astype(x.dtype)
    return bg.flip(totals, axis=axis) if reverse else totals


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    return (positions_along(x.shape, axis) == bg.argmax(x, axis=axis, keepdims=True)).astype(x.dtype)


def _undefined_where_all_hidden(y: Tensor, x: Tensor, axis: int) -> Tensor:
    """For a row that is all -inf ONNX's formula gives 0 / 0, where brograph's ops give no weight to any."""
    return bg.where(bg.all(x == -math.inf, axis=axis, keepdims=True), math.nan, y)


def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """ONNX wants even the logarithm of a probability next to 1, so that one is taken from the sum of the others."""
    y = bg.log_softmax(widened(x), axis=axis)
    is_dominant = y > -0.25
    others = bg.sum(bg.where(is_dominant, 0, bg.exp(y)), axis=axis, keepdims=True)
    y = bg.where(is_dominant, bg.log1p(-bg.minimum(others, 0.5)), y)
    return _undefined_where_all_hidden(y, x, axis).astype(x.dtype)


_SOFTMAXES: dict[str, Callable[..., Tensor]] = {
    "Softmax": lambda x, *, axis: _undefined_where_all_hidden(bg.softmax(x, axis=axis), x, axis),
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@converts(*_SOFTMAXES)
def softmax(x: Tensor, *, call: Call, axis: int | None = None) -> Tensor:
    function = _SOFTMAXES[call.node.op]
    # Before opset 13 it took all the axes from `axis` on as one.
    merges = call.node.opset < 13
    axis = checked_axis((1 if merges else -1) if axis is None else axis, x.ndim)
    if merges and axis < x.ndim - 1:
        return function(flatten(x, axis=axis), axis=-1).reshape(x.shape)
    return function(x, axis=axis)
