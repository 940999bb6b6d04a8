"""Cuts long reductions with few results into chunks, so that threads can share them."""

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import pattern_of
from brograph.ir.node import Node, elementwise

# The cut depends on shapes alone, so that the bits do not depend on the number of threads.
_LONG = 2**18
_FEW_RESULTS = 16
_CHUNK = 2**14


def split_reductions(graph: Graph) -> Graph:
    return graph.rewritten(_split) if any(map(_is_long, graph.nodes)) else graph


def _is_long(node: Node) -> bool:
    if node.name != "reduce":
        return False
    pattern = pattern_of(node.operands[0].shape, node.attributes.axes)
    lengths = [length for length, reduced in pattern if reduced]
    return (
        len(lengths) == 1
        and isinstance(lengths[0], int)
        and lengths[0] >= _LONG
        and isinstance(node.size, int)
        and node.size <= _FEW_RESULTS
    )


def _split(node: Node) -> Node:
    if not _is_long(node):
        return node
    combine, axes = node.attributes
    pattern = pattern_of(node.operands[0].shape, axes)
    axis = [reduced for _, reduced in pattern].index(True)
    x = build.reshape(node.operands[0], [length for length, _ in pattern])
    chunks, left = x.shape[axis] // _CHUNK, x.shape[axis] % _CHUNK
    whole = build.narrow(x, axis, 0, chunks * _CHUNK)
    whole = build.reshape(whole, (*x.shape[:axis], chunks, _CHUNK, *x.shape[axis + 1 :]))
    result = build.reshape(build.reduce(build.reduce(whole, combine, [axis + 1]), combine, [axis]), node.shape)
    if left == 0:
        return result
    rest = build.reduce(build.narrow(x, axis, chunks * _CHUNK, left), combine, [axis])
    return elementwise(combine, result, build.reshape(rest, node.shape))
