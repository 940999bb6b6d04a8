"""Primitives that carry a value along one axis, from each element to the next. Floats are carried in `float64`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Primitive
from brograph.ir.primitives.elementwise import NUMBERS
from brograph.ir.primitives.rules import along_axis, each_operand, expect, expect_dtype


class Run(NamedTuple):
    axis: int
    # Whether it starts at the end of the axis.
    reverse: bool


def carried_in(dtype: DType) -> DType:
    return dtypes.float64 if dtype in dtypes.FLOATS else dtype


def _in_order(run: Run, x: Array) -> Array:
    return np.flip(x, run.axis) if run.reverse else x


def _accumulated(combine: np.ufunc, run: Run, x: Array) -> Array:
    return _in_order(run, combine.accumulate(_in_order(run, x), run.axis, carried_in(x.dtype))).astype(x.dtype)


def _recurrence(run: Run, factors: Array, terms: Array) -> Array:
    result = terms.astype(carried_in(terms.dtype))
    steps, values = (np.moveaxis(_in_order(run, each), run.axis, 0) for each in (factors, result))
    for position in range(len(values)):
        values[position] += steps[position] * (values[position - 1] if position else 0)
    return result.astype(terms.dtype)


def _backwards(run: Run) -> Run:
    return Run(run.axis, not run.reverse)


def _previous(run: Run, x: Node, initial: float) -> Node:
    """For each element of `x`, the one that the run has just passed."""
    padded = build.pad(x, run.axis, int(not run.reverse), int(run.reverse), initial)
    return build.narrow(padded, run.axis, int(run.reverse), x.shape[run.axis])


def _carried_back(step: Backward) -> Node:
    """The cotangent of each running value, counting what it passes on through the factors after it."""
    back = _backwards(step.attributes)
    return recurrence.make((_previous(back, step.operands[0], 0), step.cotangent), back)


def _sum_gradient(step: Backward) -> Node:
    return running_sum.make((step.cotangent,), _backwards(step.attributes))


def _product_gradient(step: Backward) -> Node:
    return _carried_back(step) * _previous(step.attributes, step.result, 1)


def _recurrence_gradient(step: Backward) -> Gradients:
    carried = _carried_back(step)
    gradients = carried * _previous(step.attributes, step.result, 0), carried
    return [gradient if wanted else None for gradient, wanted in zip(gradients, step.wanted, strict=True)]


def _define(
    name: str, arity: int, reference: Callable[..., Array], gradient: Callable[[Backward], Gradients]
) -> Primitive:
    def infer(run: Run, x: Node, *others: Node) -> tuple[Shape, DType]:
        expect_dtype(name, NUMBERS, x, *others)
        fits = 0 <= run.axis < x.ndim and [other.shape for other in others] == [x.shape] * (arity - 1)
        expect(fits, name, f"needs {arity} operands of one shape with an axis {run.axis}", x, *others)
        return x.shape, x.dtype

    def samples(draw: Any) -> list[Node]:
        cases = (("float32", 1, False), ("float64", 2, True), ("int8", 0, True))
        return [
            primitive(*(draw((3, 5, 19), dtype) for _ in range(arity)), axis=axis, reverse=reverse)
            for dtype, axis, reverse in cases
        ]

    primitive = Primitive(
        name, Kind.KERNEL, infer, reference, Run, samples, gradient=gradient, batch=along_axis, computes_operands=True
    )
    return primitive


running_sum = _define("running_sum", 1, partial(_accumulated, np.add), each_operand(_sum_gradient))
running_product = _define("running_product", 1, partial(_accumulated, np.multiply), each_operand(_product_gradient))
# `y[i] = factors[i] * y[i - 1] + terms[i]`, from 0. It gives a product a gradient that divides by nothing.
recurrence = _define("recurrence", 2, _recurrence, _recurrence_gradient)
