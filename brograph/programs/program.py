"""A function compiled ahead of its calls, for inputs of stated types."""

import itertools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from brograph.compiler import options
from brograph.ir.node import type_text
from brograph.programs.inlining import inline
from brograph.programs.signature import Signature
from brograph.system.interrupts import uninterrupted
from brograph.tensor import trees
from brograph.tensor.capture import unique_name
from brograph.tensor.dim import Dim
from brograph.tensor.spec import Spec, shape_of
from brograph.tensor.state import State, assign_together, read_together
from brograph.tensor.tape import open_tapes
from brograph.tensor.tensor import Tensor, asarray, scalar_dtype
from brograph.tensor.trees import Path, Tree
from brograph.transforms.modes import Premises, noting_modes
from brograph.transforms.runnable import Runnable, Symbols, borrow, dense_argument, prepare, remember
from brograph.transforms.tracing import Traced, active_trace, parameter_names, placeholder, trace

if TYPE_CHECKING:
    from brograph.formats.bgx.container import Artifact


class Program:
    """What `compile` returns. Call it with tensors or NumPy arrays, by position or by name, from any thread."""

    def __init__(
        self,
        signature: Signature,
        runnable: Runnable,
        states: dict[str, State],
        initial: Sequence[Tensor],
        target: str,
        artifact: "Artifact | None" = None,
        premises: Premises | None = None,
    ) -> None:
        self._signature, self._runnable, self._premises = signature, runnable, premises
        self._states, self._initial = states, initial
        # The artifact is the one whose code the program runs, if there is one.
        self._target, self._artifact = target, artifact
        # Keyed by the shapes and dtypes of arguments that have passed every check.
        self._symbols: dict[Hashable, Symbols] = {}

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
        if self._premises is not None:
            self._premises.require()
        arrays, key = borrow(self._signature.flatten(inputs, by_name) if by_name else inputs)
        symbols = self._symbols.get(key)
        if symbols is None or active_trace() is not None or open_tapes():
            return self._check_and_call(self._signature.flatten(inputs, by_name))
        return self._runnable.run(arrays, symbols)

    def _check_and_call(self, values: list[Any]) -> Tree:
        pairs = [
            (spec, value, scalar_dtype(value, spec.dtype)) for spec, value in zip(self.inputs, values, strict=True)
        ]
        if active_trace() is not None or open_tapes():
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
        """Gives the states the values that they had when the program was compiled or loaded."""
        assign_together(list(self._states.values()), self._initial)

    def clone(self) -> "Program":
        """A program with the same code and weights, and states of its own that start at their present values."""
        states = list(self._states.values())
        values = read_together(states)
        copies = {state: State(value, name=state.name) for state, value in zip(states, values, strict=True)}
        named = {name: copies[state] for name, state in self._states.items()}
        runnable = self._runnable.with_states(copies)
        # It trains its own copies, whatever becomes of the module's parameters.
        premises = self._premises and Premises(self._premises.dropping)
        return Program(self._signature, runnable, named, self._initial, self._target, self._artifact, premises)

    def save(self, path: str | os.PathLike[str], *, targets: Sequence[str] = ()) -> None:
        """Writes an artifact for `load`, with the states' present values. A failure leaves an existing file whole.

        It has code for each of `targets`, or else for the target that the program was compiled for. The weights are
        packed for the first.
        """
        with uninterrupted():
            from brograph.programs.saving import save

        save(self, path, [targets] if isinstance(targets, str) else targets or [self._target])

    def __reduce__(self) -> tuple[Any, ...]:
        with uninterrupted():
            from brograph.programs.pickling import pickled

        return pickled(self)

    def __repr__(self) -> str:
        def listed(specs: Sequence[Spec]) -> str:
            return ", ".join(f"{spec.name}: {type_text(spec.shape, spec.dtype)}" for spec in specs)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


class Draft(NamedTuple):
    """A function that has been traced, and not yet compiled."""

    signature: Signature
    traced: Traced
    states: list[State]
    premises: Premises | None = None

    def build(self) -> Program:
        runnable = Runnable.build(self.traced, specialise=True)
        states, initial = _by_name(self.states), read_together(self.states)
        return Program(self.signature, runnable, states, initial, options.TARGET.get(), premises=self.premises)


def compile(fn: Callable[..., Tree], *specs: Tree) -> Program:
    """Traces and compiles `fn` now. Each argument is described by a `Spec`, an example array, or a tree of them."""
    if not callable(fn):
        raise TypeError(f"compile: needs a function, but got {type(fn).__name__}")
    return draft(fn, specs).build()


def draft(fn: Callable[..., Tree], specs: Sequence[Tree]) -> Draft:
    signature = _signature(parameter_names(fn, len(specs)), specs)
    nodes = [placeholder(str(spec.name), shape_of(spec), spec.dtype) for spec in signature.inputs]
    arguments = trees.filled(specs, map(Tensor, nodes).__next__)
    with noting_modes() as noted:
        traced, states = trace(lambda: fn(*arguments), nodes)
    return Draft(signature, traced, states, noted.premises(traced.written))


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
