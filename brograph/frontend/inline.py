"""Replays a compiled program's graph inside a function that is being traced."""

from collections.abc import Mapping, Sequence
from typing import Any

from brograph.frontend import trees
from brograph.frontend.tensor import Tensor, constant_node
from brograph.frontend.tracing import Traced
from brograph.frontend.trees import Tree
from brograph.ir import build, lengths
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.requirements import require_at_most


def inline(traced: Traced, arguments: Sequence[Node], symbols: Mapping[str, Length]) -> Tree:
    """The results for `arguments`, whose lengths give the graph's symbols the values `symbols`."""
    graph = traced.graph
    for small, large, message in graph.requirements:
        require_at_most(lengths.substitute(small, symbols), lengths.substitute(large, symbols), message)
    states = [state.value._node for state in traced.written + traced.read]
    given = [*arguments, *states, *map(constant_node, traced.constants)]
    # Lengths that are only required to be equal may still differ in form.
    new = {
        node: build.reshape(value, _substituted(node.shape, symbols))
        for node, value in zip(graph.inputs, given, strict=True)
    }
    for node in graph.nodes[len(given) :]:
        operands = tuple(new[operand] for operand in node.operands)
        attributes, shape = _substituted(node.attributes, symbols), _substituted(node.shape, symbols)
        new[node] = Node(node.primitive, operands, attributes, shape, node.dtype, node.source)
    outputs = (Tensor(new[node]) for node in graph.outputs)
    results = trees.filled(traced.results, outputs.__next__)
    for state, value in zip(traced.written, outputs, strict=True):
        state.value = value
    return results


def _substituted(value: Any, symbols: Mapping[str, Length]) -> Any:
    if isinstance(value, lengths.Sym):
        return lengths.substitute(value, symbols)
    if isinstance(value, tuple):
        items = [_substituted(item, symbols) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
