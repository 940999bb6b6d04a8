"""A function compiled ahead of its calls, for inputs of stated types."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from brograph.frontend import trees
from brograph.frontend.capture import unique_name
from brograph.frontend.dim import Dim
from brograph.frontend.inline import inline
from brograph.frontend.runnable import Runnable, Symbols, borrow, dense_argument, prepare, remember
from brograph.frontend.signature import Signature
from brograph.frontend.spec import Spec, shape_of
from brograph.frontend.state import State, assign_together, read_together
from brograph.frontend.tensor import Tensor, asarray, scalar_dtype
from brograph.frontend.tracing import active_trace, parameter_names, placeholder, trace
from brograph.frontend.trees import Path, Tree
from brograph.ir.node import type_text


class Program:
    """What `compile` returns. Call it with tensors or NumPy arrays, by position or by name, from any thread."""

    def __init__(
        self, signature: Signature, runnable: Runnable, states: dict[str, State], initial: Sequence[Tensor]
    ) -> None:
        self._signature, self._runnable = signature, runnable
        self._states, self._initial = states, initial
        # Keyed by the shapes and dtypes of arguments that have passed every check.
        self._symbols: OrderedDict[Hashable, Symbols] = OrderedDict()

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(trees.leaves(self._runnable.traced.results))

    @property
    def state(self) -> Mapping[str, State]:
        """The states that the function reads or writes, by name."""
        return MappingProxyType(self._states)

    def __call__(self, /, *inputs: Any, **by_name: Any) -> Tree:
        """Realized tensors, in the tree that the function returned. NumPy inputs are borrowed for the call."""
        arrays, key = borrow(self._signature.flatten(inputs, by_name) if by_name else inputs)
        symbols = self._symbols.get(key)
        if symbols is None or active_trace() is not None:
            return self._check_and_call(self._signature.flatten(inputs, by_name))
        return self._runnable.run(arrays, symbols)

    def _check_and_call(self, values: list[Any]) -> Tree:
        pairs = [
            (spec, value, scalar_dtype(value, spec.dtype)) for spec, value in zip(self.inputs, values, strict=True)
        ]
        if active_trace() is not None:
            nodes = [asarray(value, dtype=dtype)._node for _, value, dtype in pairs]
            return inline(self._runnable.traced, nodes, self._signature.symbols(nodes))
        arrays, key = prepare(
            [dense_argument(value, f"program: input {spec.name!r}", dtype) for spec, value, dtype in pairs]
        )
        symbols = self._symbols.get(key)
        if symbols is None:
            symbols = remember(self._symbols, key, tuple(self._signature.symbols(arrays).items()))
        return self._runnable.run(arrays, symbols)

    def reset(self) -> None:
        """Gives the states the values that they had when the program was compiled."""
        assign_together(list(self._states.values()), self._initial)

    def clone(self) -> "Program":
        """A program with the same code and weights, and states of its own that start at their present values."""
        states = list(self._states.values())
        values = read_together(states)
        copies = {state: State(value, name=state.name) for state, value in zip(states, values, strict=True)}
        named = {name: copies[state] for name, state in self._states.items()}
        return Program(self._signature, self._runnable.with_states(copies), named, self._initial)

    def __repr__(self) -> str:
        def listed(specs: Sequence[Spec]) -> str:
            return ", ".join(f"{spec.name}: {type_text(spec.shape, spec.dtype)}" for spec in specs)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def compile(fn: Callable[..., Tree], *specs: Tree) -> Program:
    """Traces and compiles `fn` now. Each argument is described by a `Spec`, an example array, or a tree of them."""
    if not callable(fn):
        raise TypeError(f"compile: needs a function, but got {type(fn).__name__}")
    signature = _signature(parameter_names(fn, len(specs)), specs)
    nodes = [placeholder(str(spec.name), shape_of(spec), spec.dtype) for spec in signature.inputs]
    arguments = trees.filled(specs, map(Tensor, nodes).__next__)
    traced, states = trace(lambda: fn(*arguments), nodes)
    return Program(signature, Runnable.build(traced, specialise=True), _by_name(states), read_together(states))


def _signature(names: Sequence[str], specs: Sequence[Tree]) -> Signature:
    taken: set[str] = set()

    def named_spec(path: Path, leaf: Any) -> Spec:
        name = trees.path_text(path)
        if not isinstance(leaf, Spec):
            if not hasattr(leaf, "shape") or isinstance(leaf, State):
                raise TypeError(f"compile: {name!r} must be a Spec or an example array, but got {leaf!r}")
            example = dense_argument(leaf, f"compile: {name!r}")
            leaf = Spec(example.shape, example.dtype)
        if any(isinstance(length, Dim) for length in leaf.shape):
            raise ValueError(f"compile: a length must be an int or a string, but {name!r} has the shape {leaf.shape}")
        name = leaf.name or name
        if name in taken:
            raise ValueError(f"compile: two inputs are named {name!r}")
        taken.add(name)
        return Spec(leaf.shape, leaf.dtype, name)

    return Signature(
        {name: trees.map_with_paths(named_spec, tree, (name,)) for name, tree in zip(names, specs, strict=True)}
    )


def _by_name(states: Sequence[State]) -> dict[str, State]:
    numbers = itertools.count()
    taken: set[str] = set()
    return {unique_name(state.name or f"state{next(numbers)}", taken): state for state in states}
