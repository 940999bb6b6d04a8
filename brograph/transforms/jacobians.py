"""Forward-mode derivatives, and whole matrices of derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from brograph.ir import autodiff, batching, build, dtypes
from brograph.ir.node import Gradients, Node, elementwise
from brograph.ir.tangents import Pushforward
from brograph.tensor import trees
from brograph.tensor.capture import nodes_lock
from brograph.tensor.tape import Tape, recording
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Tree
from brograph.transforms.gradients import (
    argument_positions,
    as_argnums,
    as_pair,
    as_tensors,
    cotangents_like,
    described,
    require_function,
    structure_of,
    with_variables,
)
from brograph.transforms.tracing import function_name


class _Linearised(NamedTuple):
    """One call of a function, and its derivative in one of the two modes."""

    # Of the chosen arguments, as a tuple.
    structure: Tree
    variables: list[Node]
    results: Tree
    outputs: list[Node]
    aux: Any
    derivative: Callable[[Gradients], list[Node | None]]


def _linearised(
    op: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Any,
    positions: Sequence[int],
    has_aux: bool,
    mode: Any,
) -> _Linearised:
    arguments, variables = with_variables(op, fn, args, positions)
    structure, name = structure_of(tuple(arguments[position] for position in positions)), function_name(fn)
    with recording(tape := Tape(variables, {})):
        returned = fn(*arguments, **kwargs)
        results, aux = (
            as_pair(f"{op}: with has_aux, {name}", "(result, aux)", returned) if has_aux else (returned, None)
        )
        results = as_tensors(f"{op}: the result of {name}", results)
        outputs = [tensor._node for tensor in trees.leaves(results)]
        with nodes_lock:
            derivative = mode(outputs, variables, realized=tape.realized)
    return _Linearised(structure, variables, results, outputs, aux, derivative)


def jvp(fn: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False) -> Any:
    """`fn(*primals)`, and its derivative in the direction `tangents`, which are trees like the `primals`.

    `None` stands for a tangent of zeros. With `has_aux`, `fn` returns `(result, aux)`, and `aux` comes third.
    """
    require_function("jvp", fn)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"jvp: primals and tangents must be tuples, but got {described(primals)} and {described(tangents)}"
        )
    call = _linearised("jvp", fn, primals, {}, range(len(primals)), has_aux, Pushforward)
    like = trees.filled(call.structure, map(Tensor, call.variables).__next__)
    found = autodiff.or_zeros(call.derivative(cotangents_like("jvp: the tangent", tangents, like)), call.outputs)
    pair = call.results, trees.filled(call.results, map(Tensor, found).__next__)
    return (*pair, call.aux) if has_aux else pair


def jacfwd(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the Jacobian of `fn` a column at a time, which suits few inputs and many results.

    For each tensor in the result it has a tree like the argument, whose tensors have the result's axes and then their
    own. `argnums` and `has_aux` are as in `grad`.
    """
    return _jacobian("jacfwd", fn, argnums, has_aux, is_forward=True)


def jacrev(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `jacfwd`, but a row at a time, which suits many inputs and few results."""
    return _jacobian("jacrev", fn, argnums, has_aux, is_forward=False)


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the second derivatives of `fn`: `jacfwd(jacrev(fn))`."""
    return _jacobian("hessian", _jacobian("hessian", fn, argnums, has_aux, False), argnums, has_aux, True)


def _jacobian(
    op: str, fn: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, is_forward: bool
) -> Callable[..., Any]:
    require_function(op, fn)
    numbers = as_argnums(op, "argnums", argnums)

    @functools.wraps(fn, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        positions = argument_positions(op, "argnums", numbers, len(args))
        call = _linearised(op, fn, args, kwargs, positions, has_aux, Pushforward if is_forward else autodiff.Pullback)
        varied, others = (call.variables, call.outputs) if is_forward else (call.outputs, call.variables)
        for node in varied:
            if node.dtype not in dtypes.FLOATS:
                raise TypeError(
                    f"{op}: the {'arguments' if is_forward else 'results'} must be real floats, but got {node.dtype}"
                )
        blocks = [_along_each_element(call.derivative, varied, position, others) for position in range(len(varied))]

        def block(row: int, column: int) -> Tensor:
            matrix = build.move_axis(blocks[column][row], 0, -1) if is_forward else blocks[row][column]
            return Tensor(build.reshape(matrix, call.outputs[row].shape + call.variables[column].shape))

        structure = call.structure if isinstance(argnums, Sequence) else call.structure[0]
        rows = ([block(row, column) for column in range(len(call.variables))] for row in range(len(call.outputs)))
        result = trees.filled(call.results, lambda: trees.filled(structure, iter(next(rows)).__next__))
        return (result, call.aux) if has_aux else result

    return jacobian


def _along_each_element(
    derivative: Callable[[Gradients], list[Node | None]], varied: Sequence[Node], position: int, others: Sequence[Node]
) -> list[Node]:
    """For each of `others`, the stack of what `derivative` gives for a 1 in each element of `varied[position]`."""
    like, size = varied[position], varied[position].size
    identity = elementwise("equal", *(build.positions((size, size), axis) for axis in (0, 1)))
    basis = build.reshape(build.convert(identity, like.dtype), (size, *like.shape))

    def one(direction: list[Node]) -> list[Node]:
        given = [direction[0] if each == position else None for each in range(len(varied))]
        return autodiff.or_zeros(derivative(given), others)

    return [each.batched(size) for each in batching.mapped(one, [batching.Value(basis, True)], size)]
