"""Makes an op from a NumPy function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from brograph.ir.node import Array, Backward, Gradients
from brograph.ir.primitives.custom import custom, result
from brograph.ir.requirements import require_at_most
from brograph.tensor.spec import Spec, shape_of
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.custom_vjp import cotangents_or_zeros
from brograph.transforms.gradients import cotangents_like, require_function
from brograph.transforms.tracing import function_name


def custom_op(
    fn: Callable[..., Any], infer: Callable[..., Any], *, vjp: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """An op that runs `fn` through the eager fallback, between compiled kernels.

    `fn` takes a read-only NumPy array for each operand, and returns an array or a tuple of them. It should be pure,
    since a call whose result is unused or already known may be left out. `infer` takes a `Spec` for each operand, in
    which a symbolic length is a `Dim`. It returns a `Spec` or a `(shape, dtype)` pair, or a tuple with one per result.

    `vjp(cotangent, result, *operands)` is the gradient rule. It works on tensors, and returns a tuple with a cotangent
    or `None` for each operand; with one operand the tuple may be left out. If the op returns a tuple, `cotangent` and
    `result` are tuples.
    """
    if not callable(fn) or not callable(infer):
        raise TypeError(f"custom_op: needs two functions, but got {type(fn).__name__} and {type(infer).__name__}")
    if vjp is not None:
        require_function("custom_op: vjp", vjp)
    label = function_name(fn)

    def run(*arrays: Array) -> Sequence[Any]:
        returned = fn(*arrays)
        return returned if isinstance(returned, tuple | list) else (returned,)

    @functools.wraps(fn, updated=())
    def op(*operands: Any) -> Any:
        tensors = [asarray(operand) for operand in operands]
        inferred = infer(*(Spec(tensor.shape, tensor.dtype) for tensor in tensors))
        single = not isinstance(inferred, tuple | list) or _is_pair(inferred)
        specs = [_as_spec(each, label) for each in ([inferred] if single else inferred)]
        types = tuple((shape_of(spec), spec.dtype) for spec in specs)
        for shape, _ in types:
            for length in shape:
                require_at_most(0, length, f"{label}: its infer function gave a negative length in {shape}")
        gradient = None if vjp is None else functools.partial(_gradient, vjp, single)
        node = custom(*(each._node for each in tensors), label=label, function=run, results=types, gradient=gradient)
        results = tuple(Tensor(result(node, position=position)) for position in range(len(types)))
        return results[0] if single else results

    return op


def _gradient(vjp: Callable[..., Any], single: bool, step: Backward) -> Gradients:
    cotangents = tuple(map(Tensor, cotangents_or_zeros(step)))
    results = tuple(Tensor(result(step.result, position=position)) for position in range(len(cotangents)))
    operands = tuple(map(Tensor, step.operands))
    returned = vjp(cotangents[0], results[0], *operands) if single else vjp(cotangents, results, *operands)
    if len(operands) == 1 and not isinstance(returned, tuple | list):
        returned = (returned,)
    return cotangents_like(f"{step.attributes.label}: what its vjp returns", returned, operands)


def _is_pair(value: Any) -> bool:
    """Whether `value` is a shape and a dtype, as opposed to the types of two results."""
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and isinstance(value[0], tuple | list)
        and not isinstance(value[1], Spec | tuple | list)
    )


def _as_spec(value: Any, label: str) -> Spec:
    if isinstance(value, Spec):
        return value
    if _is_pair(value):
        return Spec(*value)
    raise TypeError(
        f"{label}: its infer function must give a Spec or (shape, dtype) for each result, but gave {value!r}"
    )
