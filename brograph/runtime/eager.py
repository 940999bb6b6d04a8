"""Runs a whole graph through NumPy: no passes and no LLVM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.ir.interpret import Lengths, interpret, prepared, run_reference
from brograph.ir.node import Array, Node
from brograph.ir.primitives.custom import PAUSE
from brograph.runtime.counters import counters
from brograph.runtime.executable import Allocator, write_back
from brograph.system.mapping import reading


@dataclass(frozen=True, eq=False)
class Interpreted:
    """An `Executable`, and once it has symbols a `Bound`."""

    graph: Graph
    weights: Sequence[Buffer]
    symbols: Mapping[str, int] = field(default_factory=dict)
    allocate: Allocator = np.empty

    def bind(self, symbols: Mapping[str, int], allocate: Allocator | None = None) -> "Interpreted":
        return replace(self, symbols=Lengths(symbols, self.graph), allocate=allocate or np.empty)

    def late_inputs(self) -> set[int]:
        return set()

    def begin(self, arrays: Sequence[Array], threads: int) -> "_Paused":
        return _Paused(self, [each.copy() for each in arrays])

    def inputs(self, arrays: Sequence[Array]) -> list[Array]:
        given, weights = iter(arrays), iter(self.weights)
        return [next(weights).borrow() if node.attributes.weight else next(given) for node in self.graph.inputs]

    def copy(self, value: Array) -> Array:
        result = self.allocate(value.shape, value.dtype)
        result[...] = value
        return result

    def with_weights(self, weights: Sequence[Buffer]) -> "Interpreted":
        return replace(self, weights=weights)

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        inputs = self.inputs(arrays)
        with reading(*inputs):
            values, count = interpret(self.graph, inputs, self.symbols)
            outputs = list(map(self.copy, values))
        counters.eager_ops += count
        if updates := self.graph.updates:
            write_back(arrays, [(inputs[source], outputs[output]) for output, source in updates.items()])
        return [inputs[updates[number]] if number in updates else output for number, output in enumerate(outputs)]


class _Paused:
    """A `Paused` run, which keeps every value."""

    def __init__(self, bound: Interpreted, arrays: Sequence[Array]) -> None:
        self._bound, self._graph = bound, prepared(bound.graph)
        self._known: dict[Node, Any] = dict(zip(self._graph.inputs, bound.inputs(arrays), strict=True))
        self._lengths = Lengths(bound.symbols, self._graph)
        self._pause = next(n for n in self._graph.nodes if n.name == "custom" and n.attributes.function is PAUSE)
        self._run(self._known)
        self.values = [bound.copy(self._known[operand]) for operand in self._pause.operands]

    def resume(self, arrays: Sequence[Array], given: Sequence[Array], threads: int, again: bool) -> list[Array]:
        known: dict[Node, Any] = self._known | {self._pause: tuple(given)}
        self._run(known)
        return [self._bound.copy(known[node]) for node in self._graph.outputs]

    def _run(self, known: dict[Node, Any]) -> None:
        for node in self._graph.nodes:
            if node not in known:
                if node is self._pause:
                    return
                known[node] = run_reference(node, [known[operand] for operand in node.operands], self._lengths)
                self._lengths.note(node, known[node])
                counters.eager_ops += 1
