"""Cuts long reductions with few results into chunks, so that threads can share them."""

from collections.abc import Sequence

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import pattern_of, without_reshapes
from brograph.ir.lengths import estimate, product
from brograph.ir.node import Node, elementwise

# The cut depends on shapes alone, so that the bits do not depend on the number of threads.
LONG = 2**18
_FEW_RESULTS = 16
_CHUNK = 2**14
# With this many lines that are each longer than a chunk, threads can share the lines as they are.
_MANY_LINES = 256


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
        and lengths[0] >= LONG
        and isinstance(node.size, int)
        and node.size <= _FEW_RESULTS
    )


def _split(node: Node) -> Node:
    """Chunks are whole steps of one axis, so that a broadcast in the operand needs no division in each lane."""
    if not _is_long(node):
        return node
    (x,), (combine, axes) = node.operands, node.attributes
    if node.size == 1:
        x = without_reshapes(x)
        axes = tuple(range(x.ndim))

    def elements(some: Sequence[int]) -> int:
        return estimate(product(x.shape[axis] for axis in some))

    cut = next(number for number in range(len(axes)) if elements(axes[number + 1 :]) <= _CHUNK)
    outer, axis, inner = axes[:cut], axes[cut], axes[cut + 1 :]
    steps = _CHUNK >> (elements(inner) - 1).bit_length()
    chunks, left = divmod(elements([axis]), steps)
    if elements(outer) >= _MANY_LINES:
        lines = build.reduce(x, combine, axes[cut:])
        return build.reshape(build.reduce(lines, combine, outer), node.shape)
    whole = build.narrow(x, axis, 0, chunks * steps)
    whole = build.reshape(whole, (*x.shape[:axis], chunks, steps, *x.shape[axis + 1 :]))
    each = build.reduce(whole, combine, [later + 1 for later in axes[cut:]])
    result = build.reshape(build.reduce(each, combine, [*outer, axis]), node.shape)
    if left == 0:
        return result
    rest = build.reduce(build.narrow(x, axis, chunks * steps, left), combine, axes[cut:])
    if elements(outer) > 1:
        rest = build.reduce(rest, combine, outer)
    return elementwise(combine, result, build.reshape(rest, node.shape))
