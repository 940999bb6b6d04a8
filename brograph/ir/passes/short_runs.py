"""Keeps vectors whole where a reduction or a broadcast skips an axis and then covers a short last one.

Group norm does both when the channels are last: its statistics span the pixels and each group's few channels. As one
loop, that would fill a few lanes of each vector and fetch every cache line once for each group in it.
"""

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.indexing import pattern_of
from brograph.ir.lengths import Shape, estimate
from brograph.ir.node import Node, stretch
from brograph.ir.primitives.elementwise import copy

_SHORT = 64
# With fewer repetitions of the short run, another launch costs more than it saves.
_MANY = 64


def separate_short_runs(graph: Graph) -> Graph:
    return graph.rewritten(_separated) if any(map(_short_run, graph.nodes)) else graph


def _separated(node: Node) -> Node:
    short = _short_run(node)
    if not short:
        return node
    (x,) = node.operands
    if node.name == "reduce":
        combine, axes = node.attributes
        return build.reduce(build.reduce(x, combine, set(axes) - set(short)), combine, short)
    # Fusion gives a buffer to a copy that is read through a view.
    return stretch(copy(stretch(x, x.shape[: short[0]] + node.shape[short[0] :])), node.shape)


def _short_run(node: Node) -> range:
    """The last axes, if `node` reduces or repeats along them and is better done in two steps. Else none."""
    if node.name == "reduce":
        return _short_run_between(node.shape, node.operands[0].shape)
    # Repeated indices stay as they are: a gather reads consecutive elements where its index is the same for all lanes.
    if node.name == "broadcast" and node.dtype in dtypes.FLOATS:
        return _short_run_between(node.operands[0].shape, node.shape)
    return range(0)


def _short_run_between(small: Shape, large: Shape) -> range:
    pattern = pattern_of(large, [axis for axis, length in enumerate(small) if length == 1])
    if len(pattern) < 3 or not pattern[-1][1]:
        return range(0)
    (outer, _), _, (last, _) = pattern[-3:]
    if not isinstance(last, int) or last >= _SHORT or estimate(outer) < _MANY:
        return range(0)
    return range(max(axis for axis, length in enumerate(small) if length != 1) + 1, len(large))
