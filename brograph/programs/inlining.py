"""Replays a compiled program's graph inside a function that is being traced."""

from collections.abc import Mapping, Sequence

from brograph.ir import build, lengths
from brograph.ir.bodies import replay, substituted
from brograph.ir.lengths import Length
from brograph.ir.requirements import require_at_most
from brograph.tensor import trees
from brograph.tensor.tensor import Tensor, constant_node
from brograph.tensor.trees import Tree
from brograph.transforms.tracing import Traced


def inline(traced: Traced, arguments: Sequence[Tensor], symbols: Mapping[str, Length]) -> Tree:
    """The results for `arguments`, whose lengths give the graph's symbols the values `symbols`."""
    graph = traced.graph
    for small, large, message in graph.requirements:
        require_at_most(lengths.substitute(small, symbols), lengths.substitute(large, symbols), message)
    states = [state.value for state in traced.written + traced.read]
    given = [*(tensor._node for tensor in (*arguments, *states)), *map(constant_node, traced.constants)]
    # Lengths that are only required to be equal may still differ in form.
    pairs = zip(graph.inputs, given, strict=True)
    operands = [build.reshape(value, substituted(node.shape, symbols)) for node, value in pairs]
    outputs = map(Tensor, replay(graph, operands, symbols))
    results = trees.filled(traced.results, outputs.__next__)
    for state, value in zip(traced.written, outputs, strict=True):
        state.value = value
    return results
