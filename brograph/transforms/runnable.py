"""Calls a traced function: what `jit` and `Program` share. A small call takes microseconds, and most of it is here."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from brograph.compiler.options import THREADS
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.ir.node import Array, Node
from brograph.ir.primitives.leaves import constant
from brograph.runtime.executable import Bound, Executable
from brograph.system.recent import Recent
from brograph.tensor import encoding, trees
from brograph.tensor.arrays import DENSE, to_array
from brograph.tensor.spec import Spec
from brograph.tensor.state import State, read_together, update_in_place
from brograph.tensor.tensor import Tensor, buffers_of, realize
from brograph.tensor.trees import Tree
from brograph.transforms.tracing import Traced

Symbols: TypeAlias = tuple[tuple[str, int], ...]

CACHE_ENTRIES = 512

# Looked up once, not on every call.
_threads = THREADS.get
_ndarray = np.ndarray
_new = object.__new__
_tensor_of = operator.attrgetter("_tensor")


def borrow(arguments: Sequence[Any]) -> tuple[list[Array], Hashable]:
    """The memory of each argument, and a key of their shapes and dtypes.

    The key is None unless every argument is a realized tensor or a dense array.
    """
    arrays: list[Array] = []
    key: tuple[Any, ...] = ()
    for argument in arguments:
        if type(argument) is _ndarray:
            if argument.flags.num & DENSE != DENSE:
                return arrays, None
        elif type(argument) is not Tensor:
            return arrays, None
        elif type(argument := argument._value) is Node:
            if argument.primitive is not constant:
                return arrays, None
            argument = argument.attributes.buffer.array
        arrays.append(argument)
        key += (argument.shape, argument.dtype)
    return arrays, key


def prepare(arguments: Sequence[Tensor | Array]) -> tuple[list[Array], Hashable]:
    """`borrow`, for tensors that may be pending and for arrays that came from `dense_argument`."""
    arrays, key = borrow(arguments)
    if key is None:
        realize([argument for argument in arguments if isinstance(argument, Tensor)])
        return borrow(arguments)
    return arrays, key


def dense_argument(value: Any, label: str, dtype: Any = None) -> Tensor | Array:
    """A tensor as it is, and anything else as an array that a kernel can read. `label` names it in errors."""
    if isinstance(value, Tensor):
        return value
    try:
        return to_array(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{label}: {error}") from None


class _Loaded:
    """An executable, and the values of the read states that are among its weights. Threads swap it as a whole."""

    __slots__ = ("bound", "executable", "values")

    def __init__(self, executable: Executable, values: Sequence[Tensor]) -> None:
        self.executable, self.values = executable, values
        self.bound: Recent[Bound] = Recent(CACHE_ENTRIES)


class Runnable:
    """A traced function and its code. `values` are those of `traced.read` that `executable` has as weights."""

    __slots__ = ("_keep_contents", "_loaded", "_read", "_row", "_single", "_written", "traced")

    def __init__(self, traced: Traced, executable: Executable, values: Sequence[Tensor]) -> None:
        self.traced = traced
        self._read, self._written = traced.read, traced.written
        self._loaded = _Loaded(executable, values)
        self._single = isinstance(results := traced.results, Spec)
        # The type of the results, if they are a plain tuple or list of tensors.
        is_row = type(results) in (tuple, list) and all(isinstance(each, Spec) for each in results)
        self._row = type(results) if is_row else None
        self._keep_contents = _reads_old_values(traced)

    @classmethod
    def build(cls, traced: Traced, specialise: bool) -> "Runnable":
        values = read_together(traced.read)
        return cls(traced, encoding.build(traced.graph, _weights(traced, values), specialise), values)

    @property
    def executable(self) -> Executable:
        return self._loaded.executable

    def with_states(self, replacements: dict[State, State]) -> "Runnable":
        written, read = (tuple(replacements[state] for state in states) for states in (self._written, self._read))
        loaded = self._loaded
        return Runnable(replace(self.traced, written=written, read=read), loaded.executable, loaded.values)

    def run(self, arrays: list[Array], symbols: Symbols) -> Tree:
        """The results, for arguments that are dense and of the right types."""
        loaded = self._loaded
        if self._read and any(map(operator.is_not, map(_tensor_of, self._read), loaded.values)):
            loaded = self._reload()
        bound = loaded.bound.get(symbols)
        if bound is None:
            bound = loaded.bound.put(symbols, loaded.executable.bind(dict(symbols)))
        outputs = self._run_writing(bound, arrays) if self._written else bound.run(arrays, _threads())
        if self._single:
            result = _new(Tensor)
            result._value = outputs[0]
            return result
        if self._row:
            # The new values of the states follow the results.
            return self._row(map(Tensor, outputs[: -len(self._written)] if self._written else outputs))
        return trees.filled(self.traced.results, map(Tensor, outputs).__next__)

    def _run_writing(self, bound: Bound, arrays: list[Array]) -> list[Array]:
        threads = _threads()
        return update_in_place(self._written, self._keep_contents, lambda states: bound.run(arrays + states, threads))

    def _reload(self) -> _Loaded:
        values = read_together(self._read)
        loaded = self._loaded = _Loaded(self._loaded.executable.with_weights(_weights(self.traced, values)), values)
        return loaded


def _reads_old_values(traced: Traced) -> list[bool]:
    """For each written state. A false yes costs a copy at most, which is less than reading a stored graph."""
    if not traced.written or not isinstance(graph := traced.source, Graph):
        return [True] * len(traced.written)
    # Not `graph.users`, which would stay in memory with the graph.
    read = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    return [graph.inputs[position] in read for position in graph.updates.values()]


def _weights(traced: Traced, values: Sequence[Tensor]) -> list[Buffer]:
    return [*buffers_of(values), *traced.constants]
