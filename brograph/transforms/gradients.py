"""Differentiates functions of tensors."""

import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from brograph.ir import autodiff, build, dtypes
from brograph.ir.node import Node, full, type_text
from brograph.ir.requirements import require_equal
from brograph.tensor import trees
from brograph.tensor.capture import nodes_lock
from brograph.tensor.stack import transforms
from brograph.tensor.state import State
from brograph.tensor.tape import Tape, recording
from brograph.tensor.tensor import Tensor, asarray, scalar_dtype
from brograph.tensor.trees import Path, Tree
from brograph.transforms.modes import note_trained
from brograph.transforms.tracing import function_name, parameter_names


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of `fn`, whose result is a 0-d float tensor.

    The gradient is with respect to the positional argument `argnums`, and is a tree like it; several `argnums` give a
    tuple of those. With `has_aux`, `fn` returns `(result, aux)`, and the new function `(gradient, aux)`.
    """
    both = _differentiated("grad", fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Tree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function gives `(result, gradient)`, or with `has_aux` `((result, aux), gradient)`."""
    return _differentiated("value_and_grad", fn, argnums, has_aux)


def vjp(fn: Callable[..., Any], *primals: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """`fn(*primals)`, and a function from cotangents of that result to a tuple with the cotangents of each primal.

    The cotangents are a tree like the result. `None` stands for zeros, and those of integer results are ignored.
    """
    require_function("vjp", fn)
    arguments, variables = with_variables("vjp", fn, primals, range(len(primals)))
    structure = structure_of(tuple(arguments))
    with recording(tape := Tape(variables, {})):
        results = as_tensors(f"vjp: the result of {function_name(fn)}", fn(*arguments))
        pull = pullback_of(tape, [tensor._node for tensor in trees.leaves(results)])

    def pullback(cotangents: Tree) -> tuple[Tree, ...]:
        gradients = pull(cotangents_like("vjp: the cotangent", cotangents, results))
        return trees.filled(structure, iter(gradients).__next__)

    return results, pullback


def value_and_state_grads(
    fn: Callable[[], Any], states: Sequence[State], has_aux: bool = False
) -> tuple[Any, list[Tensor]]:
    """`fn()`, and its gradient with respect to the value that each state has now."""
    op = "value_and_grad"
    require_function(op, fn)
    stand_ins: dict[Hashable, Node] = {
        state: _variable(op, repr(state), state.value) for state in dict.fromkeys(states)
    }
    note_trained(states)
    distinct = list(stand_ins)
    tape = Tape([*stand_ins.values()], stand_ins)
    value, gradients = _value_and_gradients(op, fn, function_name(fn), tape, has_aux)
    variables = set(tape.variables)
    with nodes_lock:
        reached = autodiff.differentiable_ancestors([(value[0] if has_aux else value)._node], variables, tape.realized)
    if variables and variables.isdisjoint(reached):
        warnings.warn(
            f"{op}: the loss depends on no parameter, so every gradient is zero: call the model inside the function",
            RuntimeWarning,
            stacklevel=3,
        )
    by_state = dict(zip(distinct, gradients, strict=True))
    return value, [by_state[state] for state in states]


def _differentiated(
    op: str, fn: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    require_function(op, fn)
    several = isinstance(argnums, Sequence)
    numbers = as_argnums(op, "argnums", argnums)

    @functools.wraps(fn, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = argument_positions(op, "argnums", numbers, len(args))
        arguments, variables = with_variables(op, fn, args, positions)
        chosen = tuple(arguments[position] for position in positions)
        structure = structure_of(chosen if several else chosen[0])
        value, gradients = _value_and_gradients(
            op, lambda: fn(*arguments, **kwargs), function_name(fn), Tape(variables, {}), has_aux
        )
        return value, trees.filled(structure, iter(gradients).__next__)

    return both


def structure_of(tree: Tree) -> Tree:
    """A copy without the leaves, in case the function changes a list or dict that it is given."""
    return trees.filled(tree, object)


def _value_and_gradients(
    op: str, call: Callable[[], Any], name: str, tape: Tape, has_aux: bool
) -> tuple[Any, list[Tensor]]:
    with recording(tape):
        returned = call()
        result, aux = as_pair(f"{op}: with has_aux, {name}", "(result, aux)", returned) if has_aux else (returned, None)
        value = _scalar_result(op, name, result)
        # A number may be a constant branch, but after a float has been read it is far likelier to be `loss.item()`.
        if not isinstance(result, Tensor) and any(node.dtype in dtypes.INEXACT for node in tape.realized):
            raise TypeError(
                f"{op}: {name} read a tensor's value and returned {described(result)}, which has no gradient: "
                "return a tensor, without item(), float() or numpy()"
            )
        pull = pullback_of(tape, [value._node])
    return (value, aux) if has_aux else value, pull([full(1, (), value.dtype)])


def _scalar_result(op: str, name: str, result: Any) -> Tensor:
    problem = f"{op}: {name} must return a float scalar, but it returned"
    if result is None or isinstance(result, trees.BRANCHES):
        raise TypeError(f"{problem} {described(result)}; has_aux=True allows a second result")
    value: Tensor = as_tensors(f"{op}: the result of {name}", result)
    if value.ndim:
        raise ValueError(f"{problem} {described(value)}; reduce it, or use vjp")
    if value.dtype not in dtypes.FLOATS:
        raise TypeError(f"{problem} {described(value)}")
    return value


def pullback_of(tape: Tape, outputs: Sequence[Node]) -> Callable[[Sequence[Node | None]], list[Tensor]]:
    variables = tape.variables
    with nodes_lock:
        pull = autodiff.Pullback(outputs, variables, realized=tape.realized)
    return lambda cotangents: [Tensor(node) for node in autodiff.or_zeros(pull(cotangents), variables)]


def with_variables(
    op: str, fn: Callable[..., Any], args: Sequence[Any], positions: Sequence[int]
) -> tuple[list[Any], list[Node]]:
    """The arguments with a variable for each leaf of the chosen ones, and those variables."""
    arguments, variables = list(args), []
    names = parameter_names(fn, len(args))

    def replace(path: Path, leaf: Any) -> Tensor:
        label = f"argument {trees.path_text(path)!r}"
        variables.append(_variable(op, label, as_tensors(f"{op}: {label}", leaf)))
        return Tensor(variables[-1])

    for position in positions:
        arguments[position] = trees.map_with_paths(replace, args[position], (names[position],))
    return arguments, variables


def _variable(op: str, label: str, tensor: Tensor) -> Node:
    if tensor.dtype not in dtypes.INEXACT:
        kind = "an integer" if tensor.dtype in dtypes.INTEGERS else "a bool"
        raise TypeError(f"{op}: can differentiate only with respect to floats, but {label} is {kind} ({tensor.dtype})")
    for transform in transforms():
        transform.note_changing(tensor._node)
    return autodiff.variable(tensor._node)


def require_function(op: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{op}: needs a function, but got {type(fn).__name__}")


def as_argnums(op: str, name: str, value: int | Sequence[int]) -> list[int]:
    try:
        return [operator.index(each) for each in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        raise TypeError(f"{op}: {name} must be an int or a sequence of ints, but got {value!r}") from None


def argument_positions(op: str, name: str, numbers: Sequence[int], count: int) -> list[int]:
    for number in numbers:
        if not -count <= number < count:
            raise TypeError(f"{op}: {name} has {number}, but the call has {count} positional arguments")
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{op}: {name} must name each argument once, but got {tuple(numbers)}")
    return positions


def as_pair(label: str, form: str, returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"{label} must return a pair {form}, but it returned {described(returned)}")
    return returned[0], returned[1]


def as_tensors(label: str, tree: Tree) -> Tree:
    """The tree with its numbers and arrays made into tensors. `label` names it in errors."""

    def as_tensor(path: Path, leaf: Any) -> Tensor:
        try:
            return asarray(leaf)
        except TypeError:
            raise TypeError(f"{located(label, path)} must be a tensor, but it is {described(leaf)}") from None

    return trees.map_with_paths(as_tensor, tree)


def cotangents_like(label: str, given: Tree, like: Tree) -> list[Node | None]:
    """A cotangent from `given` for each tensor in `like`, or None for zeros. `label` names `given` in errors."""
    nodes: list[Node | None] = []
    for path, model, part in trees.matched(like, given):
        if part is None or model is None or (isinstance(model, Tensor) and model.dtype not in dtypes.INEXACT):
            nodes += [None] * len(trees.leaves(model))
        else:
            nodes.append(conformed(located(label, path), part, model))
    return nodes


def conformed(label: str, given: Any, like: Tree, whose: str = "") -> Node:
    """`given`, which must have the type of the tensor `like`. In errors, `whose` follows that type."""
    rule = f"{label} must be {described(like)}{whose}, but it is"
    if not isinstance(like, Tensor) or given is None or isinstance(given, trees.BRANCHES):
        raise TypeError(f"{rule} {described(given)}")
    dtype, shape = scalar_dtype(given, like.dtype), like._node.shape
    tensor = as_tensors(label, given) if dtype is None else asarray(given, dtype=dtype)
    problem = f"{rule} {described(tensor)}"
    if tensor.dtype != like.dtype:
        raise TypeError(problem)
    if tensor.ndim != like.ndim:
        raise ValueError(problem)
    for first, second in zip(tensor._node.shape, shape, strict=True):
        require_equal(first, second, problem)
    return build.reshape(tensor._node, shape)


def located(label: str, path: Path) -> str:
    return f"{label} at {trees.path_text(path)!r}" if path else label


def described(value: Any) -> str:
    return type_text(value.shape, value.dtype) if isinstance(value, Tensor) else trees.described(value)
