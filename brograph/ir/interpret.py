"""Runs a graph through its primitives' NumPy references."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brograph.ir import lengths
from brograph.ir.graph import Graph, defined_by
from brograph.ir.node import Array, Kind, Node
from brograph.ir.passes.carries import drop_dead_carries
from brograph.ir.passes.decompose import decompose


def bind_lengths(value: Any, symbols: Mapping[str, int]) -> Any:
    """An attribute, or a tuple of them, with each symbolic length replaced by its value."""
    if isinstance(value, lengths.Sym):
        return lengths.evaluate(value, symbols)
    if isinstance(value, tuple):
        items = [bind_lengths(item, symbols) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


class Lengths(dict[str, int]):
    """The values of a graph's symbolic lengths so far. Each requirement is checked as soon as it can be."""

    def __init__(self, given: Mapping[str, int], graph: Graph | None = None) -> None:
        super().__init__(given)
        self._pending = graph.requirements if graph else ()
        for name in (name for node in (graph.definers if graph else ()) for name in defined_by(node)):
            self.pop(name, None)
        self._check()

    def note(self, node: Node, value: Any) -> None:
        """Takes the lengths that `node` defines from its value."""
        if not defined_by(node):
            return
        if node.name == "measure":
            self[defined_by(node)[0]] = max(int(value), 0)
        else:
            for (shape, _), array in zip(node.attributes.results, value, strict=True):
                pairs = (pair for pair in zip(shape, array.shape, strict=True) if pair[0] in node.attributes.defines)
                self.update({name: length for own, length in pairs for name in lengths.symbols_of(own)})
        self._check()

    def _check(self) -> None:
        pending, self._pending = self._pending, ()
        for requirement in pending:
            if self.keys() >= set(requirement.symbols):
                requirement.check(self)
            else:
                self._pending += (requirement,)


def run_reference(node: Node, operands: Sequence[Any], symbols: Mapping[str, int]) -> Any:
    assert node.primitive.reference is not None
    if node.name == "loop":
        return node.primitive.reference(node.attributes, *operands, symbols=symbols)
    attributes = bind_lengths(node.attributes, symbols) if symbols and not defined_by(node) else node.attributes
    if node.kind is Kind.EAGER:
        return node.primitive.reference(attributes, *operands)
    with np.errstate(all="ignore"):
        return np.asarray(node.primitive.reference(attributes, *operands)).astype(node.dtype, copy=False)


def interpret(graph: Graph, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[list[Array], int]:
    """The outputs, which may be views of the inputs, and the number of references that ran."""
    graph = prepared(graph)
    return run_prepared(graph, inputs, symbols), len(graph.nodes) - len(inputs)


def prepared(graph: Graph) -> Graph:
    return drop_dead_carries(decompose(graph))


def run_prepared(graph: Graph, inputs: Sequence[Array], symbols: Mapping[str, int]) -> list[Array]:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    unread = {node: len(users) for node, users in graph.users.items()}
    outputs = set(graph.outputs)
    known = Lengths(symbols, graph)
    for node in graph.nodes[len(inputs) :]:
        values[node] = run_reference(node, [values[operand] for operand in node.operands], known)
        known.note(node, values[node])
        for operand in node.operands:
            unread[operand] -= 1
            if not unread[operand] and operand not in outputs:
                del values[operand]
    return [values[node] for node in graph.outputs]
