"""Runs a whole graph through NumPy: no passes and no LLVM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.ir.interpret import Lengths, interpret
from brograph.ir.node import Array
from brograph.runtime.counters import counters
from brograph.runtime.executable import write_back
from brograph.system.mapping import reading


@dataclass(frozen=True, eq=False)
class Interpreted:
    """An `Executable`, and once it has symbols a `Bound`."""

    graph: Graph
    weights: Sequence[Buffer]
    symbols: Mapping[str, int] = field(default_factory=dict)

    def bind(self, symbols: Mapping[str, int]) -> "Interpreted":
        return replace(self, symbols=Lengths(symbols, self.graph))

    def with_weights(self, weights: Sequence[Buffer]) -> "Interpreted":
        return replace(self, weights=weights)

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        given, weights = iter(arrays), iter(self.weights)
        inputs = [next(weights).borrow() if node.attributes.weight else next(given) for node in self.graph.inputs]
        with reading(*inputs):
            values, count = interpret(self.graph, inputs, self.symbols)
            outputs = [np.array(value, order="C") for value in values]
        counters.eager_ops += count
        if updates := self.graph.updates:
            write_back(arrays, [(inputs[source], outputs[output]) for output, source in updates.items()])
        return [inputs[updates[number]] if number in updates else output for number, output in enumerate(outputs)]
