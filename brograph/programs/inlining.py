"""Replays a compiled program's graph inside a function that is being traced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from brograph.ir import build, scopes
from brograph.ir.bodies import nested_nodes, replay, substituted
from brograph.ir.graph import defined_by
from brograph.ir.lengths import Length
from brograph.ir.requirements import require_at_most
from brograph.tensor import trees
from brograph.tensor.tensor import Tensor, constant_node
from brograph.tensor.trees import Tree
from brograph.transforms.tracing import Traced


def inline(traced: Traced, arguments: Sequence[Tensor], symbols: Mapping[str, Length]) -> Tree:
    """The results for `arguments`, whose lengths give the graph's symbols the values `symbols`."""
    graph = traced.graph
    if (scope := scopes.current()) is not None:
        # Each call finds lengths of its own.
        found = dict.fromkeys(name for node in nested_nodes(graph) for name in defined_by(node))
        symbols = {**symbols, **{name: scope.new_symbol() for name in found}}
    elif graph.definers:
        raise TypeError("program: it has lengths that depend on data, so differentiate it under jit or compile")
    for requirement in graph.requirements:
        require_at_most(*substituted(requirement, symbols))
    states = [state.value for state in traced.written + traced.read]
    given = [*(tensor._node for tensor in (*arguments, *states)), *map(constant_node, traced.constants)]
    # Lengths that are only required to be equal may still differ in form.
    pairs = zip(graph.inputs, given, strict=True)
    operands = [build.reshape(value, substituted(node.shape, symbols)) for node, value in pairs]
    outputs = map(Tensor, replay(replace(graph, requirements=()), operands, symbols))
    results = trees.filled(traced.results, outputs.__next__)
    changed = set(traced.changed())
    for state, value in zip(traced.written, outputs, strict=True):
        if state in changed:
            state.value = value
    return results
