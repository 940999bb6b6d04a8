"""Functions with a gradient rule of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from brograph.ir import autodiff, dtypes
from brograph.ir.node import Backward, Gradients, Node, full
from brograph.ir.primitives.composites import straight_through
from brograph.ir.primitives.custom import NamedRule, custom_gradient, result
from brograph.tensor import trees
from brograph.tensor.stack import transforms
from brograph.tensor.tape import open_tapes, sources_of
from brograph.tensor.tensor import Tensor, asarray
from brograph.tensor.trees import Tree
from brograph.transforms.fingerprint import is_array
from brograph.transforms.gradients import (
    argument_positions,
    as_argnums,
    as_pair,
    as_tensors,
    cotangents_like,
    require_function,
)
from brograph.transforms.tracing import function_name

# The functions whose `fwd` is running. It usually calls the function itself, which must not call `fwd` again.
_in_forward: ContextVar[frozenset["custom_vjp"]] = ContextVar("in_forward", default=frozenset())
_TENSOR = object()


def _split(tree: Tree) -> tuple[list[Node], Tree]:
    """The nodes of the tree's tensors and arrays, and the tree without them."""
    nodes = [asarray(leaf)._node for leaf in trees.leaves(tree) if is_array(leaf)]
    return nodes, trees.map_with_paths(lambda _, leaf: _TENSOR if is_array(leaf) else leaf, tree)


def _joined(nodes: Sequence[Node], rest: Tree) -> Tree:
    remaining = iter(nodes)
    return trees.map_with_paths(lambda _, leaf: Tensor(next(remaining)) if leaf is _TENSOR else leaf, rest)


class custom_vjp:
    """`fn`, with the gradient rule that `defvjp` gives it. Arguments and results are trees.

    The arguments at `nondiff_argnums` get no gradient, and are passed to the rule as they are.
    """

    def __init__(self, fn: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> None:
        require_function("custom_vjp", fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, function_name(fn)
        self._fixed = as_argnums("custom_vjp", "nondiff_argnums", nondiff_argnums)
        self._rule: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """While differentiating, `fwd(*args)` runs in place of the function, and returns `(result, residuals)`.

        `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with the cotangent of each other argument, or `None`
        for zeros.
        """
        require_function("defvjp", fwd)
        require_function("defvjp", bwd)
        self._rule = fwd, bwd

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        given, arguments = _split(self._positional(args, kwargs))
        fixed = sorted(argument_positions("custom_vjp", "nondiff_argnums", self._fixed, len(arguments)))
        if not transforms():
            return self._results(self._fn(*_joined(given, arguments)))
        inputs = [autodiff.variable(node) for node in given]
        # A function that is only traced may yet be differentiated, as part of a program. Then `fwd` runs late.
        is_late = not open_tapes() or self in _in_forward.get() or self._rule is None
        if is_late:
            results, residuals = self._results(self._fn(*_joined(inputs, arguments))), None
        else:
            results, residuals = self._forward(_joined(inputs, arguments))
        (values, outputs), (saved, residuals) = _split(results), _split(residuals)
        input_count, closure_start = len(given), len(given) + len(saved)

        def apply(step: Backward) -> Gradients:
            if any(step.wanted[closure_start:]):
                raise TypeError(
                    f"custom_vjp: {self._name} uses a value that is being differentiated but is not among its "
                    "arguments, so its rule cannot give that gradient: pass the value as an argument"
                )
            primals = _joined(step.operands, arguments)
            kept = self._forward(primals)[1] if is_late else _joined(step.operands[input_count:], residuals)
            gradients = self._backward(primals, fixed, kept, _joined(cotangents_or_zeros(step), outputs))
            return [*gradients, *[None] * (len(step.operands) - input_count)]

        rule = NamedRule(self._name)
        rule.apply = apply
        types = tuple((value.shape, value.dtype) for value in values)
        several = custom_gradient(*given, *saved, *sources_of(values, inputs), rule=rule, results=types)
        ruled = [
            straight_through(result(several, position=position), value) if value.dtype in dtypes.INEXACT else value
            for position, value in enumerate(values)
        ]
        return _joined(ruled, outputs)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The rule takes every argument by position, defaults included."""
        try:
            signature = inspect.signature(self._fn)
        except ValueError:
            signature = inspect.signature(lambda *args: None)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"custom_vjp: {self._name}: {error}") from None
        bound.apply_defaults()
        if names := sorted(bound.kwargs.keys() & kwargs.keys()):
            raise TypeError(f"custom_vjp: a rule takes arguments by position, but {self._name} was given {names}")
        return bound.args

    def _results(self, returned: Tree) -> Tree:
        return as_tensors(f"custom_vjp: the result of {self._name}", returned)

    def _functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self._rule is None:
            raise TypeError(f"cannot differentiate the custom_vjp {self._name}: give it a gradient rule with defvjp")
        return self._rule

    def _forward(self, arguments: Sequence[Any]) -> tuple[Tree, Tree]:
        fwd, _ = self._functions()
        token = _in_forward.set(_in_forward.get() | {self})
        try:
            returned = fwd(*arguments)
        finally:
            _in_forward.reset(token)
        results, residuals = as_pair(f"custom_vjp: the fwd of {self._name}", "(result, residuals)", returned)
        return self._results(results), residuals

    def _backward(self, arguments: Sequence[Any], fixed: Sequence[int], residuals: Tree, cotangent: Tree) -> Gradients:
        """A cotangent for each tensor in `arguments`."""
        _, bwd = self._functions()
        returned = bwd(*(arguments[position] for position in fixed), residuals, cotangent)
        count = len(arguments) - len(fixed)
        label = f"custom_vjp: what the bwd of {self._name} returns"
        if not isinstance(returned, tuple | list) or len(returned) != count:
            got = len(returned) if isinstance(returned, tuple | list) else f"a {type(returned).__name__}"
            raise TypeError(f"{label} must be a tuple with a cotangent for each of {count} arguments, but got {got}")
        remaining = iter(returned)
        given = [None if position in fixed else next(remaining) for position in range(len(arguments))]
        tensors = trees.map_with_paths(lambda _, leaf: leaf if isinstance(leaf, Tensor) else None, arguments)
        return cotangents_like(label, given, tensors)


def cotangents_or_zeros(step: Backward) -> list[Node]:
    """Those of a node with several results. A user's rule is given tensors for all of them."""
    types = step.attributes.results
    return [given or full(0, shape, dtype) for given, (shape, dtype) in zip(step.cotangents, types, strict=True)]
