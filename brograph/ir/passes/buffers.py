"""Gives a buffer of its own to whatever is written in place or handed to the caller."""

from collections.abc import Mapping
from dataclasses import replace

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length
from brograph.ir.node import Kind, Node
from brograph.ir.primitives import leaves, updates
from brograph.ir.primitives.elementwise import copy

# As an index map, a concatenation reads every piece at every position.
_MAX_MAPPED_PIECES = 4


def own_buffers(graph: Graph) -> Graph:
    """Afterwards, nothing else uses what an update or a loop overwrites, and outputs are distinct and not inputs."""
    outputs = set(graph.outputs)

    def is_spare(node: Node) -> bool:
        while len(graph.users[node]) == 1 and node not in outputs:
            if node.name != "reshape":
                return node.kind is Kind.UPDATE or node.name in ("copy", "empty") or is_carry(node)
            node = node.operands[0]
        return False

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        operands = tuple([new[operand] for operand in node.operands])
        overwritten = len(node.attributes.results) if node.name == "loop" else int(node.kind is Kind.UPDATE)
        operands = tuple(
            _fresh(operand) if position < overwritten and not is_spare(node.operands[position]) else operand
            for position, operand in enumerate(operands)
        )
        if node.name == "concat" and len(operands) > _MAX_MAPPED_PIECES:
            return _piece_by_piece(node, operands)
        return node.with_operands(operands)

    owned = graph.rebuilt(rule)
    taken = set(owned.inputs)
    results = []
    for node in owned.outputs:
        results.append(copy.make((node,), copy.attributes(), node.source) if without_reshapes(node) in taken else node)
        taken.add(without_reshapes(node))
    return replace(owned, outputs=tuple(results))


def is_carry(node: Node) -> bool:
    """Whether `node` is a result of a loop, which leaves it in the buffer of its first value."""
    return node.name == "result" and node.operands[0].name == "loop"


def _fresh(node: Node) -> Node:
    return leaves.empty.make((), node.attributes) if node.name == "empty" else copy(node)


def _piece_by_piece(concat: Node, pieces: tuple[Node, ...]) -> Node:
    axis = concat.attributes.axis
    result = leaves.empty(shape=concat.shape, dtype=concat.dtype)
    start: Length = 0
    for piece in pieces:
        result = updates.update_slice.make((result, piece), build.axis_window(result, axis, start, piece.shape[axis]))
        start = start + piece.shape[axis]
    return result
