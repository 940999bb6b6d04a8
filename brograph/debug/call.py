"""One call of a program, as data that can be run any number of times without touching the program's states."""

from dataclasses import dataclass
from typing import Any

from brograph.ir.buffer import Buffer, aligned_empty
from brograph.ir.graph import Graph
from brograph.ir.interpret import Lengths
from brograph.ir.node import Array, Node
from brograph.programs.program import Program
from brograph.tensor.state import read_together
from brograph.tensor.tensor import buffers_of
from brograph.transforms.runnable import dense_argument, prepare


@dataclass(frozen=True, eq=False)
class Call:
    graph: Graph
    arguments: list[Array]
    # The values of the states that the graph writes.
    states: list[Array]
    weights: list[Buffer]
    symbols: dict[str, int]

    def arrays(self) -> list[Array]:
        """What a run takes. It overwrites the states, so they are copies."""
        copies = [aligned_empty(state.shape, state.dtype) for state in self.states]
        for copy, state in zip(copies, self.states, strict=True):
            copy[...] = state
        return [*self.arguments, *copies]

    def input_values(self) -> dict[Node, Array]:
        values = [*self.arguments, *self.states, *(weight.borrow() for weight in self.weights)]
        return dict(zip(self.graph.inputs, values, strict=True))


def call_of(program: Program, inputs: tuple[Any, ...]) -> Call:
    """Refuses the inputs that the program would."""
    signature, traced = program.parts.signature, program.parts.runnable.traced
    values = zip(signature.inputs, signature.flatten(inputs, {}), strict=True)
    arguments, _ = prepare([dense_argument(value, f"program: input {spec.name!r}") for spec, value in values])
    symbols = signature.symbols(arguments)
    Lengths(symbols, traced.graph)
    buffers = buffers_of(read_together(traced.written + traced.read))
    written, read = buffers[: len(traced.written)], buffers[len(traced.written) :]
    return Call(traced.graph, arguments, [each.borrow() for each in written], [*read, *traced.constants], symbols)
