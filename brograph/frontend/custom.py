"""Makes an op from a NumPy function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from brograph.frontend.spec import Spec, shape_of
from brograph.frontend.tensor import Tensor, asarray
from brograph.frontend.tracing import function_name
from brograph.ir.node import Array
from brograph.ir.primitives.custom import custom, result
from brograph.ir.requirements import require_at_most


def custom_op(fn: Callable[..., Any], infer: Callable[..., Any]) -> Callable[..., Any]:
    """An op that runs `fn` through the eager fallback, between compiled kernels.

    `fn` takes a read-only NumPy array for each operand, and returns an array or a tuple of them. It should be pure,
    since a call whose result is unused or already known may be left out. `infer` takes a `Spec` for each operand, in
    which a symbolic length is a `Dim`. It returns a `Spec` or a `(shape, dtype)` pair, or a tuple with one per result.
    """
    if not callable(fn) or not callable(infer):
        raise TypeError(f"custom_op: needs two functions, but got {type(fn).__name__} and {type(infer).__name__}")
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
        node = custom(*(tensor._node for tensor in tensors), label=label, function=run, results=types)
        results = tuple(Tensor(result(node, position=position)) for position in range(len(types)))
        return results[0] if single else results

    return op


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
