"""Operations that stay whole until the decomposition pass, so that they can have rules of their own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import WIDE_FLOATS, DType
from brograph.ir.lengths import Shape, product
from brograph.ir.node import (
    Backward,
    Batch,
    Gradients,
    Kind,
    NoAttributes,
    Node,
    Primitive,
    elementwise,
    with_leading_axis,
)
from brograph.ir.primitives.elementwise import (
    ORDERED,
    abs_,
    exp_nonpositive,
    is_zero,
    log,
    log1p,
    sigmoid,
    sqrt,
    unchanged,
)
from brograph.ir.primitives.rules import along_axis, each_operand, expect_dtype, no_gradient, partials
from brograph.ir.primitives.views import Axis


def composite(
    name: str,
    decompose: Callable[..., Node],
    samples: Callable[[Any], Sequence[Node]],
    attributes: type[Any] = NoAttributes,
    allowed: Collection[DType] = WIDE_FLOATS,
    gradient: Callable[[Backward], Gradients] | None = None,
    batch: Callable[[Batch], Node] = with_leading_axis,
) -> Primitive:
    """A composite whose operands share a dtype, and whose result has the type of the first."""

    def infer(_: Any, x: Node, *others: Node) -> tuple[Shape, DType]:
        expect_dtype(name, allowed, x, *others)
        return x.shape, x.dtype

    return Primitive(name, Kind.COMPOSITE, infer, None, attributes, samples, decompose, gradient=gradient, batch=batch)


stop_gradient: Primitive = composite(
    "stop_gradient", lambda _, x: x, lambda draw: [stop_gradient(draw((5,)))], allowed=dtypes.ALL, gradient=no_gradient
)

# The value of its second operand, standing in for the first, which gets the whole gradient.
straight_through: Primitive = composite(
    "straight_through",
    lambda _, x, value: value,
    lambda draw: [straight_through(x, x + 1) for x in [draw((5,))]],
    allowed=dtypes.INEXACT,
    gradient=partials(unchanged, None),
)


def _clip_gradient(is_clipped: Callable[[Node, Node], Node]) -> Callable[[Backward], Gradients]:
    return partials(
        lambda g, y, x, bound: build.where(is_clipped(x, bound), 0, g),
        lambda g, y, x, bound: build.where(is_clipped(x, bound), g, 0),
    )


# `maximum` and `minimum`, except that a tie goes to the first operand alone.
clip_below: Primitive = composite(
    "clip_below",
    lambda _, x, bound: elementwise("maximum", x, bound),
    lambda draw: [clip_below(draw((37,)), draw((37,)))],
    allowed=ORDERED,
    gradient=_clip_gradient(lambda x, bound: x < bound),
)
clip_above: Primitive = composite(
    "clip_above",
    lambda _, x, bound: elementwise("minimum", x, bound),
    lambda draw: [clip_above(draw((37,)), draw((37,)))],
    allowed=ORDERED,
    gradient=_clip_gradient(lambda x, bound: x > bound),
)

relu: Primitive = composite(
    "relu",
    lambda _, x: elementwise("maximum", x, 0),
    lambda draw: [relu(draw((37,)))],
    gradient=partials(lambda g, y, x: build.where(y <= 0, 0, g)),
)
softplus: Primitive = composite(
    "softplus",
    lambda _, x: elementwise("maximum", x, 0) + log1p(elementwise("exp", -abs_(x))),
    lambda draw: [softplus(draw((37,), low=-30, high=30))],
    gradient=partials(lambda g, y, x: g * sigmoid(x)),
)


def _softmax_parts(x: Node, axis: int) -> tuple[Node, Node, Node]:
    """`x` less its largest value, the exponentials of that, and their sum: 1 for a slice that is all -inf."""
    peak = build.reduce(x, "maximum", [axis])
    shifted = x - build.where(elementwise("equal", peak, -np.inf), 0, peak)
    powers = exp_nonpositive(shifted)
    mass = build.reduce(powers, "add", [axis])
    return shifted, powers, build.where(elementwise("equal", mass, 0), 1, mass)


def _softmax(attributes: Axis, x: Node) -> Node:
    _, powers, mass = _softmax_parts(x, attributes.axis)
    return powers * (1 / mass)


def _log_softmax(attributes: Axis, x: Node) -> Node:
    shifted, _, mass = _softmax_parts(x, attributes.axis)
    return shifted - log(mass)


def _softmax_gradient(step: Backward) -> Node:
    y = step.result
    # An entry that is left out passes nothing on, even if its cotangent is not finite.
    weighted = build.where(is_zero(y), 0, step.cotangent) * y
    return weighted - y * build.reduce(weighted, "add", [step.attributes.axis])


def _log_softmax_gradient(step: Backward) -> Node:
    g = build.where(elementwise("equal", step.result, -np.inf), 0, step.cotangent)
    return g - exp_nonpositive(step.result) * build.reduce(g, "add", [step.attributes.axis])


# An entry of -inf is left out, even if that leaves out a whole slice.
softmax: Primitive = composite(
    "softmax",
    _softmax,
    lambda draw: [softmax(draw((5, 37)), axis=axis) for axis in (0, 1)],
    Axis,
    gradient=each_operand(_softmax_gradient),
    batch=along_axis,
)
log_softmax: Primitive = composite(
    "log_softmax",
    _log_softmax,
    lambda draw: [log_softmax(draw((5, 37)), axis=axis) for axis in (0, 1)],
    Axis,
    gradient=each_operand(_log_softmax_gradient),
    batch=along_axis,
)


def mean(x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with length 1."""
    return build.reduce(x, "add", axes) / product(x.shape[axis] for axis in axes)


def root(total: Node, order: float = 2) -> Node:
    """The root that ends a norm. It is infinitely steep at 0, so that goes around it and has the gradient 0."""
    zero = is_zero(total)
    total = build.where(zero, 1, total)
    return build.where(zero, 0, sqrt(total) if order == 2 else elementwise("power", total, 1 / order))


class Standardize(NamedTuple):
    axes: tuple[int, ...]
    # Whether to subtract the mean first, as layer norm does and RMS norm does not.
    centered: bool


def deviation_and_scale(attributes: Standardize, x: Node, eps: Node) -> tuple[Node, Node]:
    if attributes.centered:
        x = x - mean(x, attributes.axes)
    return x, 1 / sqrt(mean(x * x, attributes.axes) + eps)


def _standardize(attributes: Standardize, x: Node, eps: Node) -> Node:
    deviation, scale = deviation_and_scale(attributes, x, eps)
    return deviation * scale


def _standardize_by_x(step: Backward) -> Node:
    g, y, (axes, centered) = step.cotangent, step.result, step.attributes
    _, scale = deviation_and_scale(step.attributes, *step.operands)
    return ((g - mean(g, axes) if centered else g) - y * mean(g * y, axes)) * scale


def _standardize_by_eps(step: Backward) -> Node:
    _, scale = deviation_and_scale(step.attributes, *step.operands)
    terms = step.cotangent * step.result * (scale * scale * -0.5)
    return build.reshape(build.reduce(terms, "add", range(terms.ndim)), ())


def _batch_standardize(step: Batch) -> Node:
    x, eps = step.all_batched()
    attributes = step.attributes._replace(axes=tuple(axis + 1 for axis in step.attributes.axes))
    if step.is_batched[1]:
        return _standardize(attributes, x, build.reshape(eps, (step.size, *(1,) * step.node.ndim)))
    return standardize.make((x, step.operands[1]), attributes)


# Scales to a mean square of 1 over the axes. The second operand is 0-d, and is added under the root.
standardize: Primitive = composite(
    "standardize",
    _standardize,
    lambda draw: [
        standardize(draw((3, 5, 19)), draw((), low=0.01, high=0.1), axes=axes, centered=centered)
        for axes, centered in (((2,), True), ((1, 2), False))
    ],
    Standardize,
    gradient=each_operand(_standardize_by_x, _standardize_by_eps),
    batch=_batch_standardize,
)
