"""Users' NumPy functions and gradient rules as nodes, and how a node has several results."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import batching, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Backward, Batch, Gradients, Kind, Node, Primitive, full, type_text
from brograph.ir.primitives.rules import expect


class _Marker(enum.Enum):
    PAUSE = "the caller gives the results"

    def __call__(self, *_: Array) -> Any:
        raise TypeError("a program with a pause runs in two parts")


# As the function of a `custom` node. `runtime/pauses.py` has its meaning.
PAUSE = _Marker.PAUSE


class Custom(NamedTuple):
    label: str
    # Takes the operands as arrays, and returns a sequence with one array for each result.
    function: Callable[..., Any]
    results: tuple[tuple[Shape, DType], ...]
    gradient: Callable[[Backward], Gradients] | None = None
    # Whether the function and its gradient rule take any leading axes, as long as all the operands have them.
    takes_batches: bool = False


class NamedRule(str):
    """A user's gradient rule. Text, pickles and comparisons see its name alone, which is all that the values need."""

    apply: Callable[[Backward], Gradients]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class CustomGradient(NamedTuple):
    # A `NamedRule`, in the process that traced it.
    rule: str
    results: tuple[tuple[Shape, DType], ...]


class Result(NamedTuple):
    position: int


def _call(attributes: Custom, *operands: Array) -> tuple[Array, ...]:
    views = [operand.view() for operand in operands]
    for view in views:
        view.flags.writeable = False
    # Copies, because the function may keep what it returns, or return an operand.
    results = tuple(np.array(result, order="C") for result in attributes.function(*views))
    if [(result.shape, result.dtype) for result in results] != list(attributes.results):
        got = ", ".join(f"{result.dtype}{list(result.shape)}" for result in results)
        promised = ", ".join(type_text(*each) for each in attributes.results)
        raise ValueError(f"{attributes.label}: returned {got}, but its infer function promised {promised}")
    return results


def _result_type(attributes: Result, several: Node) -> tuple[Shape, DType]:
    results = getattr(several.attributes, "results", ())
    expect(
        0 <= attributes.position < len(results), "result", f"needs a node with a result {attributes.position}", several
    )
    return results[attributes.position]


def placeholder_type(*_: Any) -> tuple[Shape, DType]:
    return (), dtypes.bool_


def _custom_op_gradient(step: Backward) -> Gradients:
    if step.attributes.gradient is None:
        raise TypeError(
            f"cannot differentiate the custom_op {step.attributes.label}: it has no gradient rule; give it one with "
            "vjp=, or put stop_gradient around it"
        )
    return step.attributes.gradient(step)


def _named_rule_gradient(step: Backward) -> Gradients:
    rule = step.attributes.rule
    if not isinstance(rule, NamedRule):
        raise TypeError(f"cannot differentiate the custom_vjp {rule}: a saved program does not keep its gradient rule")
    return rule.apply(step)


def _batched_results(step: Batch) -> tuple[tuple[Shape, DType], ...]:
    return tuple(((step.size, *shape), dtype) for shape, dtype in step.attributes.results)


def results_of(several: Node) -> list[Node]:
    return [result(several, position=position) for position in range(len(several.attributes.results))]


def _one_by_one(attributes: Custom, is_batched: list[bool], *operands: Array) -> list[Array]:
    size = len(operands[is_batched.index(True)])
    pairs = list(zip(operands, is_batched, strict=True))
    calls = [attributes.function(*(x[n, ...] if own else x for x, own in pairs)) for n in range(size)]
    if not calls:
        return [np.empty((0, *shape), dtype) for shape, dtype in attributes.results]
    return list(map(np.stack, zip(*calls, strict=True)))


def _batch_custom(step: Batch) -> list[Node]:
    attributes = step.attributes._replace(results=_batched_results(step))
    if attributes.takes_batches:
        return results_of(custom.make(step.all_batched(), attributes))
    function = functools.partial(_one_by_one, step.attributes, step.is_batched)
    gradient = attributes.gradient and batching.gradient_rule(attributes.gradient, step)
    return results_of(custom.make(step.operands, attributes._replace(function=function, gradient=gradient)))


def _batch_named_rule(step: Batch) -> list[Node]:
    rule = step.attributes.rule
    if isinstance(rule, NamedRule):
        rule = NamedRule(rule)
        rule.apply = batching.gradient_rule(step.attributes.rule.apply, step)
    return results_of(custom_gradient(*step.operands, rule=rule, results=_batched_results(step)))


# A node with a `results` attribute stands for a tuple. Its own type is a placeholder, and only `result` reads it.
custom: Primitive = Primitive(
    "custom", Kind.EAGER, placeholder_type, _call, Custom, gradient=_custom_op_gradient, batch=_batch_custom
)
result: Primitive = Primitive("result", Kind.EAGER, _result_type, lambda a, several: several[a.position], Result)

# Has results with a gradient rule but no values. Each is the first operand of a `straight_through`, so decomposing
# leaves nothing that reads them.
custom_gradient: Primitive = Primitive(
    "custom_gradient",
    Kind.COMPOSITE,
    placeholder_type,
    None,
    CustomGradient,
    decompose=lambda _, *operands: full(False, (), dtypes.bool_),
    gradient=_named_rule_gradient,
    batch=_batch_named_rule,
)
