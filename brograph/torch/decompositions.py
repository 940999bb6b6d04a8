"""PyTorch's own definitions of ops in terms of others.

They are traced one op at a time, after the graph itself. So the graph keeps eager's strides and aliasing, and an op
whose definition has something that we lack can still run whole.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from brograph.torch.lengths import SYMBOLIC


def is_traced(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, *SYMBOLIC))


def _definitions(op: Any) -> Iterator[Callable[..., Any]]:
    if isinstance(op, torch._ops.OpOverload) and op._can_decompose():
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def _described(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, *map(str, (value.shape, value.stride(), value.storage_offset())), value.is_conj()
    return type(value).__name__, str(value)


class Decompositions:
    """The layers of a model repeat, so each is traced once for its arguments' types."""

    def __init__(self, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        self._graphs: dict[Hashable, torch.fx.GraphModule | None] = {}

    def graph(self, op: Any, arguments: Any, options: Any) -> torch.fx.GraphModule | None:
        """It takes those leaves of the fake `arguments` and `options` that are traced."""
        leaves, structure = pytree.tree_flatten((arguments, options))
        key = op, str(structure), *map(_described, leaves)
        if key in self._graphs:
            return self._graphs[key]

        def apply(definition: Callable[..., Any], given: Any) -> Any:
            remaining = iter(given)
            filled = [next(remaining) if is_traced(leaf) else leaf for leaf in leaves]
            positional, named = pytree.tree_unflatten(filled, structure)
            # A graph's lists are immutable, and some definitions write to theirs.
            result = definition(*(list(each) if isinstance(each, list) else each for each in positional), **named)
            # Making a named tuple would be traced as an op.
            return tuple(result) if isinstance(result, tuple) else result

        fakes = list(filter(is_traced, leaves))
        graphs = (self._traced(lambda *given, each=each: apply(each, given), fakes) for each in _definitions(op))
        graph = next((each for each in graphs if each and all(node.target != op for node in each.graph.nodes)), None)
        # One that finds a length in data names it, and each use needs a name of its own.
        if graph is None or not any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes):
            self._graphs[key] = graph
        return graph

    def _traced(self, function: Callable[..., Any], fakes: list[Any]) -> torch.fx.GraphModule | None:
        mode = detect_fake_mode(fakes) or self._fake_mode
        trace = functools.partial(make_fx, tracing_mode="real", _allow_non_fake_inputs=True)
        try:
            with mode, torch.no_grad(), enable_python_dispatcher():
                # One tensor in two places would be one placeholder.
                fakes = [each.detach() if isinstance(each, torch.Tensor) else each for each in fakes]
                module = trace(function)(*fakes)
                if any(is_mutating(node.target) for node in module.graph.nodes):
                    module = trace(dispatch_functionalize(function, FunctionalTensorMode()))(*fakes)
        except Exception:  # Many cover only some arguments, and refuse the rest in ways of their own.
            return None
        return module


def is_mutating(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable
