"""Runs a graph through its primitives' NumPy references."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brograph.ir import lengths
from brograph.ir.bodies import Body, substituted
from brograph.ir.graph import Graph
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
    return substituted(value, symbols) if isinstance(value, Body) else value


def run_reference(node: Node, operands: Sequence[Any], symbols: Mapping[str, int]) -> Any:
    assert node.primitive.reference is not None
    attributes = bind_lengths(node.attributes, symbols) if symbols else node.attributes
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
    for node in graph.nodes[len(inputs) :]:
        values[node] = run_reference(node, [values[operand] for operand in node.operands], symbols)
        for operand in node.operands:
            unread[operand] -= 1
            if not unread[operand] and operand not in outputs:
                del values[operand]
    return [values[node] for node in graph.outputs]
