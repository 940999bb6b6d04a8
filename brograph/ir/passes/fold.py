"""Moves work that depends on weights alone out of the graph, to be done once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from brograph.ir.bodies import replay
from brograph.ir.graph import Graph, in_order
from brograph.ir.indexing import STRIDED_VIEWS, without_reshapes
from brograph.ir.lengths import Sym
from brograph.ir.node import Kind, Node, WeightUse
from brograph.ir.primitives import leaves

# A folded value may be larger than the weights that it comes from only if it is this small.
_SMALL_BYTES = 2**16


class Folded(NamedTuple):
    """A weight that is the one output of `graph`, whose inputs are the given weights numbered `sources`."""

    graph: Graph
    sources: tuple[int, ...]


def fold_constants(graph: Graph) -> tuple[Graph, list[Folded]]:
    """The graph with a further weight input for each folded value, and how to compute those."""
    weights = [node for node in graph.inputs if node.attributes.weight]
    chosen = _worth_folding(graph) if weights else []
    if not chosen:
        return graph, []
    inputs = {
        node: leaves.input_.make((), leaves.Input(f"folded{number}", node.shape, node.dtype, True), node.source)
        for number, node in enumerate(chosen)
    }

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        return inputs.get(node) or node.with_operands(tuple([new[operand] for operand in node.operands]))

    numbers = {node: number for number, node in enumerate(weights)}
    folded = replace(graph.rebuilt(rule), inputs=(*graph.inputs, *inputs.values()))
    return folded, [extracted(node, numbers) for node in chosen]


def composed(graph: Graph, sources: Sequence[Folded | int]) -> Folded:
    """What `graph` makes of weights that are given (a number) or folded, as a fold of given weights alone."""
    given: dict[int, Node] = {}

    def weight(number: int, like: Node) -> Node:
        return given.setdefault(number, like.primitive.make((), like.attributes))

    operands = [
        weight(source, node)
        if isinstance(source, int)
        else replay(source.graph, list(map(weight, source.sources, source.graph.inputs)))[0]
        for source, node in zip(sources, graph.inputs, strict=True)
    ]
    return extracted(replay(graph, operands)[0], {node: number for number, node in given.items()})


def packable(right: Node) -> tuple[Node, bool] | None:
    """If the right side of a product is a whole weight: that input, and whether it is read transposed."""
    transposes = right.name == "permute" and right.attributes.axes[:-2] == tuple(range(right.ndim - 2))
    matrix = right.operands[0] if transposes else right
    is_weight = matrix.name == "input" and matrix.attributes.weight
    return (matrix, matrix is not right) if is_weight else None


def fixed_nodes(graph: Graph) -> set[Node]:
    """Those that depend on no input but weights."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        if node.attributes.weight if node.name == "input" else fixed.issuperset(node.operands):
            fixed.add(node)
    return fixed


def _worth_folding(graph: Graph) -> list[Node]:
    # For each value that is the same on every call, the bytes of the largest weight behind it.
    behind: dict[Node, int] = {}
    for node in graph.nodes:
        if node.name == "input":
            if node.attributes.weight:
                behind[node] = _bytes(node)
        elif all(operand in behind for operand in node.operands) and can_run_early(node):
            behind[node] = max((behind[operand] for operand in node.operands), default=0)

    chosen = []
    needed = set(graph.results)
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        if behind.get(node) and node not in outputs and _saves_work(node, graph.users[node], behind[node]):
            chosen.append(node)
        else:
            needed.update(node.operands)
    return chosen[::-1]


def can_run_early(node: Node) -> bool:
    stands_alone = node.kind is not Kind.EAGER and not hasattr(node.attributes, "results")
    return stands_alone and node.name != "check" and not _is_symbolic((node.shape, node.attributes))


def _is_symbolic(value: object) -> bool:
    return isinstance(value, Sym) or (isinstance(value, tuple) and any(map(_is_symbolic, value)))


def _saves_work(node: Node, users: list[Node], source_bytes: int) -> bool:
    if node.name == "input":
        return False
    as_second = {user.primitive.weights for user in users if user.operands[1:2] == (node,)}
    if WeightUse.ENCODED in as_second:
        return True
    if node.name in STRIDED_VIEWS and all(user.primitive.weights is not WeightUse.WHOLE for user in users):
        # A view is free, but only a whole weight can be packed.
        if WeightUse.PACKED not in as_second or packable(node):
            return False
        source_bytes *= without_reshapes(node).primitive.growth
    else:
        source_bytes *= max((user.primitive.growth for user in users if user.primitive.weights), default=1)
    largest = source_bytes * len(node.operands) if node.name == "concat" else source_bytes
    return _bytes(node) <= max(largest, _SMALL_BYTES)


def _bytes(node: Node) -> int:
    assert isinstance(node.size, int)
    return node.size * node.dtype.itemsize


def extracted(node: Node, numbers: Mapping[Node, int]) -> Folded:
    sources = [each for each in in_order([node]) if each.name == "input"]
    # Plain inputs, named by position, so that equal layers share one plan.
    inputs = {
        source: leaves.input_(name=f"source{position}", shape=source.shape, dtype=source.dtype)
        for position, source in enumerate(sources)
    }
    graph = Graph(tuple(sources), (node,)).rewritten(lambda each: inputs.get(each, each))
    return Folded(replace(graph, inputs=tuple(inputs.values())), tuple(numbers[source] for source in sources))
