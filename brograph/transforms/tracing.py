"""Runs a function on placeholders, to find its graph and the states that it touches."""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brograph.ir import requirements, scopes
from brograph.ir.bodies import mentioned, needed_definers
from brograph.ir.buffer import Buffer
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.lengths import Shape
from brograph.ir.node import Node
from brograph.ir.primitives.leaves import input_
from brograph.runtime.counters import counters
from brograph.system.interrupts import handlers_outside
from brograph.tensor import trees
from brograph.tensor.capture import capture, unique_name
from brograph.tensor.dim import Dim
from brograph.tensor.spec import spec_of
from brograph.tensor.stack import Transform, inside
from brograph.tensor.state import State
from brograph.tensor.tape import require_no_variables
from brograph.tensor.tensor import Tensor, asarray
from brograph.tensor.trees import Path, Tree


class Trace(Transform):
    """Stands between a function that is being traced and the states, which tracing leaves as they are."""

    def __init__(self) -> None:
        # For each state, in the order that they were first touched: its value on entry, and its value now.
        self.incoming: dict[State, Node] = {}
        self.latest: dict[State, Node] = {}
        self._changing: set[Node] = set()

    def read(self, state: State) -> Node:
        if state not in self.incoming:
            name = f"state{len(self.incoming)}"
            self.incoming[state] = self.latest[state] = placeholder(name, state.shape, state.dtype)
        return self.latest[state]

    def write(self, state: State, value: Node) -> None:
        self.read(state)
        self.latest[state] = value

    def note_changing(self, value: Node) -> None:
        self._changing.add(value)

    def is_weight(self, state: State) -> bool:
        """A weight is packed, which is slow to do again. So one that may soon change is written back, at no cost."""
        return self.latest[state] is self.incoming[state] and self.incoming[state] not in self._changing


@dataclass(frozen=True, eq=False)
class Traced:
    """A function as data.

    The graph's inputs are the arguments, the `written` states, and then its weights: the states that are only `read`,
    and the `constants`. Its outputs are the leaves of `results`, and then the new values of the written states.
    """

    # The graph, or what reads it when it is first needed.
    source: Graph | Callable[[], Graph]
    # A tree of named specs.
    results: Tree
    written: tuple[State, ...]
    read: tuple[State, ...]
    constants: tuple[Buffer, ...]

    @functools.cached_property
    def graph(self) -> Graph:
        return self.source if isinstance(self.source, Graph) else self.source()

    def changed(self) -> list[State]:
        """The written states, less those that get their own value back."""
        graph = self.graph
        pairs = zip(self.written, graph.updates.items(), strict=True)
        return [state for state, (new, old) in pairs if graph.outputs[new] is not graph.inputs[old]]


def placeholder(name: str, shape: Shape, dtype: DType) -> Node:
    return input_(name=name, shape=shape, dtype=dtype)


def trace(call: Callable[[], Tree], arguments: Sequence[Node]) -> tuple[Traced, list[State]]:
    """What `call` computes from the placeholders `arguments`, and its states in the order that it touched them."""
    counters.traces += 1
    states = Trace()
    # Apart from the transforms outside it, since it has stand-ins of its own for the states.
    given = mentioned(tuple(node.shape for node in arguments))
    with handlers_outside(), inside(states), requirements.collecting() as needed, scopes.of_function(given) as scope:
        results = as_results(call())

    written = tuple(state for state in states.incoming if not states.is_weight(state))
    read = tuple(filter(states.is_weight, states.incoming))
    outputs = [tensor._node for tensor in trees.leaves(results)]
    require_no_variables([*outputs, *states.latest.values()])
    roots = [*outputs, *(states.latest[state] for state in written)]
    graph, constants = capture(
        roots,
        [*arguments, *(states.incoming[state] for state in written)],
        [states.incoming[state] for state in read],
        definers=needed_definers(scope, roots, needed),
    )
    updates = {len(outputs) + number: len(arguments) + number for number in range(len(written))}
    # Of those that differ only in their words, the first is the one that would be raised.
    distinct: dict[Any, requirements.Requirement] = {}
    for each in needed:
        distinct.setdefault((each.small, each.large), each)
    graph = replace(graph, requirements=tuple(distinct.values()), updates=updates)
    return Traced(graph, _result_specs(results), written, read, tuple(constants)), list(states.incoming)


def as_results(tree: Tree) -> Tree:
    """What a traced function returned, with its numbers and arrays made into tensors."""

    def as_tensor(path: Path, leaf: Any) -> Tensor:
        if not isinstance(leaf, Tensor | Dim | numbers.Real | np.ndarray | np.generic):
            where = f" at {trees.path_text(path)!r}" if path else ""
            raise TypeError(
                "a traced function must return tensors, None, or tuples, lists and dicts of them, "
                f"but it returned a {type(leaf).__name__}{where}"
            )
        return asarray(leaf)

    return trees.map_with_paths(as_tensor, tree)


def _result_specs(results: Tree) -> Tree:
    taken: set[str] = set()

    def named(path: Path, tensor: Tensor) -> Any:
        head, *rest = path or (0,)
        name = trees.path_text((f"output{head}" if isinstance(head, int) else head, *rest))
        return spec_of(tensor._node, unique_name(name, taken))

    return trees.map_with_paths(named, results)


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """Names for the first `count` positional arguments of `function`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
    extra = (f"{rest}.{number - len(names)}" if rest else f"input{number}" for number in range(len(names), count))
    return [*names[:count], *extra]


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
