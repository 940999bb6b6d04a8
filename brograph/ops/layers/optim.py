"""Optimiser steps for one parameter, and an initialiser. Each step is elementwise, so it fuses into one kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import product
from brograph.ir.node import Node, Operand, full
from brograph.ir.primitives import elementwise as pointwise, leaves
from brograph.ops.support.arguments import ShapeLike, as_float, as_int, as_scalar, as_sequence, as_shape
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, common_dtype, float_node, integer_node, parameter, rounded
from brograph.ops.support.streams import word_argument
from brograph.tensor.tensor import Tensor


def as_non_negative(op: str, name: str, value: Any) -> float:
    number = as_float(op, name, value)
    if not number >= 0:
        raise ValueError(f"{op}: {name} must not be negative, but got {number}")
    return number


def as_betas(op: str, betas: Any) -> tuple[float, float]:
    found = [as_float(op, "each of betas", beta) for beta in as_sequence(betas)]
    if len(found) != 2 or not all(0 <= beta < 1 for beta in found):
        raise ValueError(f"{op}: betas must be two numbers in [0, 1), but got {betas}")
    return found[0], found[1]


def learning_rate(op: str, lr: TensorLike, dtype: DType) -> Node:
    checked = Tensor(float_node(op, "lr", lr)) if as_scalar(lr) is None else as_non_negative(op, "lr", lr)
    return parameter(op, "lr", checked, dtype)


def _operands(op: str, **tensors: TensorLike) -> tuple[list[Node], list[DType]]:
    """The tensors, which must have the shape of the first, in the dtype to compute in, and the dtype that each had."""
    nodes = [float_node(op, name, value) for name, value in tensors.items()]
    nodes = [shaped_as(op, name, node, nodes[0].shape) for name, node in zip(tensors, nodes, strict=True)]
    wide = dtypes.computed_in(common_dtype(op, nodes))
    return [build.convert(node, wide) for node in nodes], [node.dtype for node in nodes]


def with_decay(grad: Node, param: Node, weight_decay: Operand) -> Node:
    return grad + param * weight_decay if weight_decay else grad


def sgd_step(
    param: TensorLike,
    grad: TensorLike,
    velocity: TensorLike,
    *,
    lr: TensorLike = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> tuple[Tensor, Tensor]:
    """The parameter and velocity after one step of `torch.optim.SGD` without dampening. `lr` may be a 0-d tensor."""
    op = "sgd_step"
    (value, slope, speed), kept = _operands(op, param=param, grad=grad, velocity=velocity)
    momentum = as_non_negative(op, "momentum", momentum)
    slope = with_decay(slope, value, as_non_negative(op, "weight_decay", weight_decay))
    speed = speed * momentum + slope
    value = value - learning_rate(op, lr, value.dtype) * (slope + speed * momentum if nesterov else speed)
    return rounded(value, kept[0]), rounded(speed, kept[2])


class AdamScales(NamedTuple):
    """The learning rate and the bias corrections, gathered so that an element takes one root and one division."""

    of_step: Node
    of_deviation: Node


class Beta(NamedTuple):
    """A moment's rate of decay, and what follows from it. All were computed in `float64`."""

    kept: Operand
    added: Operand
    logarithm: Operand

    @classmethod
    def of_number(cls, beta: float) -> "Beta":
        return cls(beta, 1 - beta, math.log(beta) if beta else -math.inf)

    @classmethod
    def of_node(cls, beta: Node, dtype: DType) -> "Beta":
        return cls(*(build.convert(each, dtype) for each in (beta, 1 - beta, pointwise.log(beta))))


def adam_scales(lr: Node, step: Node, betas: Sequence[Beta]) -> AdamScales:
    def correction(beta: Beta) -> Node:
        # As written, `1 - beta**step` would lose half of float32's digits to cancellation in the first steps.
        return -pointwise.expm1(build.convert(step, lr.dtype) * beta.logarithm)

    return AdamScales(lr / correction(betas[0]), 1 / pointwise.sqrt(correction(betas[1])))


def adam_moments(grad: Node, m: Node, v: Node, betas: Sequence[Beta]) -> tuple[Node, Node]:
    return m * betas[0].kept + grad * betas[0].added, v * betas[1].kept + grad * grad * betas[1].added


def adam_change(m: Node, v: Node, scales: AdamScales, eps: Operand) -> Node:
    return scales.of_step * m / (pointwise.sqrt(v) * scales.of_deviation + eps)


def adam_decay(param: Node, grad: Node, lr: Node, weight_decay: Operand, decoupled: bool) -> tuple[Node, Node]:
    """The parameter and the gradient, of which weight decay changes one."""
    if decoupled and weight_decay:
        return param * (1 - lr * weight_decay), grad
    return param, with_decay(grad, param, weight_decay)


def adam_step(
    param: TensorLike,
    grad: TensorLike,
    m: TensorLike,
    v: TensorLike,
    step: TensorLike,
    *,
    lr: TensorLike = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The parameter and both moments after one step of `torch.optim.Adam`, or of AdamW if the decay is decoupled.

    `step` numbers this update, from 1. It and `lr` may be 0-d tensors, so that one program serves a whole run.
    """
    op = "adam_step"
    (value, slope, first, second), kept = _operands(op, param=param, grad=grad, m=m, v=v)
    if as_scalar(step) is None:
        number = parameter(op, "step", Tensor(integer_node(op, "step", step)), value.dtype)
    elif as_int(op, "step", step) < 1:
        raise ValueError(f"{op}: step must be at least 1, but got {step}")
    else:
        number = parameter(op, "step", step, value.dtype)
    rate, eps = learning_rate(op, lr, value.dtype), as_non_negative(op, "eps", eps)
    decays = list(map(Beta.of_number, as_betas(op, betas)))
    weight_decay = as_non_negative(op, "weight_decay", weight_decay)
    value, slope = adam_decay(value, slope, rate, weight_decay, decoupled_weight_decay)
    first, second = adam_moments(slope, first, second, decays)
    value = value - adam_change(first, second, adam_scales(rate, number, decays), eps)
    return rounded(value, kept[0]), rounded(first, kept[2]), rounded(second, kept[3])


def xavier_uniform(key: int, shape: ShapeLike, *, counter: int = 0, gain: float = 1.0) -> Tensor:
    """`float32` values of shape `(out, in, *kernel)`, uniform within `gain * sqrt(6 / (fan_in + fan_out))` of 0.

    Element `i` comes from output `counter + i` of SplitMix64, seeded with `key`, and has the same bits everywhere.
    """
    op = "xavier_uniform"
    lengths = as_shape(op, shape)
    if len(lengths) < 2:
        raise ValueError(f"{op}: shape must be (out, in, *kernel), but got {lengths}")
    golden = 0x9E3779B97F4A7C15
    start = word_argument(as_int(op, "key", key) + (as_int(op, "counter", counter) + 1) * golden)
    z = start + build.convert(leaves.iota(length=product(lengths)), dtypes.uint64) * golden
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    top = build.convert(build.convert((z ^ (z >> 31)) >> 40, dtypes.int32), dtypes.float32)
    fans = full((lengths[0] + lengths[1]) * product(lengths[2:]), (), dtypes.float32)
    bound = pointwise.sqrt(6 / fans) * as_float(op, "gain", gain)
    return Tensor(build.reshape((top * 2.0**-23 - 1) * bound, lengths))
