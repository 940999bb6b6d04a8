"""A function compiled ahead of its calls, for inputs of stated types."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from brograph.compiler import options
from brograph.formats.bgx.container import Artifact
from brograph.ir.graph import Graph
from brograph.ir.lengths import typically
from brograph.ir.namesakes import watching
from brograph.ir.node import type_text
from brograph.ir.requirements import is_loose
from brograph.programs.inlining import inline
from brograph.programs.loading import restore, unpickled
from brograph.programs.parts import Parts, Pickled
from brograph.programs.shared_names import traced_apart
from brograph.programs.signature import Signature, solvable
from brograph.system.interrupts import uninterrupted
from brograph.system.recent import Recent
from brograph.tensor import encoding, trees
from brograph.tensor.arrays import DENSE
from brograph.tensor.capture import unique_name
from brograph.tensor.dim import Dim
from brograph.tensor.entropy import Unkept
from brograph.tensor.spec import Spec, shape_of
from brograph.tensor.stack import transforms
from brograph.tensor.state import State, assign_together, read_together
from brograph.tensor.tensor import Tensor, asarray, buffers_of, scalar_dtype
from brograph.tensor.trees import Path, Tree
from brograph.transforms.gradients import require_function
from brograph.transforms.modes import Premises, noting_modes
from brograph.transforms.runnable import CACHE_ENTRIES, Runnable, Symbols, borrow, dense_argument, prepare
from brograph.transforms.tracing import Traced, parameter_names, placeholder, trace


class Program:
    """What `compile` returns. Call it with tensors or NumPy arrays, by position or by name, from any thread."""

    def __init__(self, parts: Parts) -> None:
        # For brograph's own tools. Its fields may change with any release.
        self.parts = parts
        self._signature, self._runnable, self._premises = parts.signature, parts.runnable, parts.premises
        # Keyed by the shapes and dtypes of arguments that have passed every check.
        self._symbols: Recent[Symbols] = Recent(CACHE_ENTRIES)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(trees.leaves(self._runnable.traced.results))

    @property
    def graph(self) -> Graph:
        """The IR as it was traced, which `dump` shows as text. Its form may change with any release."""
        return self._runnable.traced.graph

    @property
    def state(self) -> Mapping[str, State]:
        """The states that the function reads or writes, by name."""
        return MappingProxyType(self.parts.states)

    def __call__(self, /, *inputs: Any, **by_name: Any) -> Tree:
        """Realized tensors, in the tree that the function returned. NumPy inputs are borrowed for the call."""
        if self._premises is not None:
            self._premises.require()
        arrays, key = borrow(self._signature.flatten(inputs, by_name) if by_name else inputs)
        symbols = self._symbols.get(key)
        if symbols is None or transforms():
            return self._check_and_call(self._signature.flatten(inputs, by_name))
        return self._runnable.run(arrays, symbols)

    def _check_and_call(self, values: list[Any]) -> Tree:
        pairs = zip(self.inputs, values, strict=True)
        if transforms():
            tensors = [asarray(value, dtype=scalar_dtype(value, spec.dtype)) for spec, value in pairs]
            return inline(self._runnable.traced, tensors, self._signature.symbols([each._node for each in tensors]))
        arrays, key = prepare([_dense(spec, value) for spec, value in pairs])
        symbols = self._symbols.get(key)
        if symbols is None:
            symbols = self._symbols.put(key, tuple(self._signature.symbols(arrays).items()))
        return self._runnable.run(arrays, symbols)

    def reset(self) -> None:
        """Gives the states the values that they had when the program was compiled or loaded."""
        assign_together(list(self.state.values()), self.parts.initial)

    def clone(self) -> "Program":
        """A program with the same code and weights, and states of its own that start at their present values."""
        states = list(self.state.values())
        values = read_together(states)
        copies = {state: State(value, name=state.name) for state, value in zip(states, values, strict=True)}
        copies |= {state: state for state in states if isinstance(state, Unkept)}
        named = {name: copies[state] for name, state in self.state.items()}
        runnable = self._runnable.with_states(copies)
        # It trains its own copies, whatever becomes of the module's parameters.
        premises = self._premises and Premises(self._premises.dropping)
        return Program(self.parts._replace(runnable=runnable, states=named, premises=premises))

    def save(self, path: str | os.PathLike[str], *, targets: Sequence[str] = ()) -> None:
        """Writes an artifact for `load`, with the states' present values. A failure leaves an existing file whole.

        It has code for each of `targets`, or else for the target that the program was compiled for. The weights are
        packed for the first.
        """
        with uninterrupted():
            from brograph.programs.saving import save

        save(self.parts, path, [targets] if isinstance(targets, str) else targets or [self.parts.target])

    def __getstate__(self) -> Pickled:
        with uninterrupted():
            from brograph.programs.saving import pickled

        return pickled(self.parts)

    def __setstate__(self, state: Pickled) -> None:
        Program.__init__(self, unpickled(state))

    def __repr__(self) -> str:
        def listed(specs: Sequence[Spec]) -> str:
            return ", ".join(f"{spec.name}: {type_text(spec.shape, spec.dtype)}" for spec in specs)

        return f"<Program ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def _dense(spec: Spec, value: Any) -> Any:
    # A decoder has new shapes at each call, and dozens of arrays that need nothing.
    if type(value) is np.ndarray and value.dtype is spec.dtype and value.flags.num & DENSE == DENSE:
        return value.view()
    return dense_argument(value, f"program: input {spec.name!r}", scalar_dtype(value, spec.dtype))


class Draft(NamedTuple):
    """A function that has been traced, and not yet compiled."""

    signature: Signature
    traced: Traced
    states: list[State]
    premises: Premises | None = None

    def build(self) -> Program:
        signature, traced, states, premises = self._quantized()
        runnable, initial = Runnable.build(traced, specialise=True), read_together(states)
        return Program(Parts(signature, runnable, _by_name(states), initial, options.TARGET.get(), premises=premises))

    def _quantized(self) -> "Draft":
        """With codes in the place of the floats, which an artifact then need not hold. That ends their being states."""
        traced = self.traced
        if (rewritten := encoding.rewrite(traced.graph)) is None:
            return self
        values = read_together(traced.read)
        sources = {number for each in rewritten.encodings for number in each.source.sources}
        encoded = {state: values[number] for number, state in enumerate(traced.read) if number in sources}
        graph, weights = rewritten.graph, encoding.weights_for(rewritten, [*buffers_of(values), *traced.constants])
        first = len(graph.inputs) - len(weights)
        pairs = zip(graph.inputs[first:], rewritten.kept, strict=False)
        read = {node: traced.read[n] for node, n in pairs if n < len(traced.read) and n not in sources}
        constants = {node: each for node, each in zip(graph.inputs[first:], weights, strict=True) if node not in read}
        graph = replace(graph, inputs=(*graph.inputs[:first], *read, *constants))
        traced = replace(traced, source=graph, read=tuple(read.values()), constants=tuple(constants.values()))
        remaining = {*traced.written, *traced.read}
        premises = (self.premises or Premises())._replace(encoded=tuple(encoded.items())) if encoded else self.premises
        return Draft(self.signature, traced, [state for state in self.states if state in remaining], premises)


def compile(fn: Callable[..., Tree], *specs: Tree, output_names: Sequence[str] | None = None) -> Program:
    """Traces and compiles `fn` now. Each argument is described by a `Spec`, an example array, or a tree of them.

    `output_names` has a name for each tensor that `fn` returns, for `Program.outputs` and the tools that show them.
    """
    require_function("compile", fn)
    drafted = draft(fn, specs)
    if output_names is not None:
        drafted = drafted._replace(traced=_with_output_names(drafted.traced, output_names))
    return drafted.build()


def load(path: str | os.PathLike[str], *, compile: bool = True) -> Program:
    """The program that `Program.save` wrote. An artifact is executable code: trust it as you would a shared library.

    The weights are mapped, so processes that load one file share them. While the program lives, the file may be deleted
    or replaced, as `save` does; if it is written into, calls raise `FormatError`, as loading a damaged file does. If
    none of its code fits this machine and release, it is compiled from its graph with a warning, or under
    `compile=False` refused.
    """
    return Program(restore(Artifact.open(path), compile))


def draft(fn: Callable[..., Tree], specs: Sequence[Tree]) -> Draft:
    signature = _signature(parameter_names(fn, len(specs)), specs)
    # This may be inside another function's trace, whose symbols are not these.
    with watching(None):
        return traced_apart(signature, partial(_drafted, fn)) if is_loose() else _drafted(fn, signature)


def _drafted(fn: Callable[..., Tree], signature: Signature) -> Draft:
    nodes = [placeholder(str(spec.name), shape_of(spec), spec.dtype) for spec in signature.inputs]
    arguments = trees.filled(list(signature.parameters.values()), map(Tensor, nodes).__next__)

    def call() -> Tree:
        signature.require_bounds()
        return fn(*arguments)

    with noting_modes() as noted, typically(typical := signature.typical()):
        traced, states = trace(call, nodes)
    traced = replace(traced, source=replace(traced.graph, typical=typical))
    return Draft(signature, traced, states, noted.premises(traced.changed()))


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

    pairs = zip(names, specs, strict=True)
    return Signature(solvable({name: trees.map_with_paths(named_spec, tree, (name,)) for name, tree in pairs}))


def _with_output_names(traced: Traced, names: Sequence[str]) -> Traced:
    specs = trees.leaves(traced.results)
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"compile: output_names must be a list of names, but got {names!r}")
    if len(names) != len(specs):
        raise ValueError(f"compile: the function returns {len(specs)} tensors, but output_names has {len(names)}")
    taken: set[str] = set()
    named = (Spec(spec.shape, spec.dtype, unique_name(name, taken)) for spec, name in zip(specs, names, strict=True))
    return replace(traced, results=trees.filled(traced.results, named.__next__))


def _by_name(states: Sequence[State]) -> dict[str, State]:
    numbers = itertools.count()
    taken: set[str] = set()
    return {unique_name(state.name or f"state{next(numbers)}", taken): state for state in states}
