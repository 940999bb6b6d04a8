"""Ops that make tensors, random ones among them."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import as_tensor, computed_in, is_float, scaled, widened
from brograph.torch.registry import Call, converts


def _filled(value: Any, call: Call) -> Tensor:
    return bg.broadcast_to(as_tensor(value, call.dtype), call.shape)


_EMPTY = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided prims::empty_strided"
converts(*_EMPTY.split(), "zero", "zeros", "zeros_like", "new_zeros")(lambda *_, call: _filled(0, call))
converts("_efficientzerotensor")(lambda *_, call: _filled(0, call))
converts("ones", "ones_like", "new_ones")(lambda *_, call: _filled(1, call))
converts("full", "full_like", "new_full", "fill", "scalar_tensor")(lambda *given, call: _filled(given[-1], call))


@converts("arange")
def arange(*ends: Any, call: Call) -> Tensor:
    start, _, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    dtype = bg.float64 if is_float(call.dtype) else bg.int64
    values = scaled(bg.arange(call.shape[0]).astype(dtype), step)
    return values if isinstance(start, int) and not start else values + as_tensor(start, dtype)


converts("prims::iota")(lambda _, *, start, step, call: arange(start, None, step, call=call))


def _uniform(call: Call) -> Tensor:
    """In the dtype of the result, with as few bits as that has, so that none rounds up to 1."""
    if call.dtype == bg.float64:
        raise NotImplementedError("brograph draws float32")
    draws = bg.random.uniform(call.key(), call.shape)
    unit = float(bg.finfo(call.dtype).eps) / 2
    return draws if call.dtype == bg.float32 else bg.floor(draws / unit) * unit


converts("rand.default", "rand_like.default")(lambda _, *, call: _uniform(call))


@converts("randn.default", "randn_like.default")
def normal(_: Any, *, call: Call) -> Tensor:
    if computed_in(call.dtype) != bg.float32:
        raise NotImplementedError("brograph draws float32")
    return bg.random.normal(call.key(), call.shape)


@converts("bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Tensor, p: Any, *, call: Call) -> Tensor:
    return bg.random.uniform(call.key(), x.shape) < as_tensor(p, bg.float32)


converts("bernoulli.default")(lambda p, *, call: bernoulli(p, p, call=call))


@converts("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None, *, call: Call) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, bg.ones(x.shape, dtype=bg.bool)
    kept = bg.random.uniform(call.key(), x.shape) >= p
    return dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0), kept


@converts("native_dropout_backward")
def dropout_backward(g: Tensor, kept: Tensor, scale: float) -> Tensor:
    g = widened(g)
    return g * bg.where(kept, as_tensor(scale, g.dtype), 0)
