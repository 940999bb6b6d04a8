"""Weights that a plan uses only in rearranged pieces, such as the two halves of a gate's matrix.

The pieces are stored, as derived weights, and the whole is put together again if something asks for it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brograph.ir.buffer import Buffer, aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.interpret import bind_lengths
from brograph.ir.node import Array, Node
from brograph.ir.text import parse_graph
from brograph.runtime.plan import Fold
from brograph.system.mapping import reading

# The primitives that only move their operands' elements.
_REARRANGING = frozenset({"input", "reshape", "permute", "slice", "concat", "copy"})


class Piece(NamedTuple):
    """A derived weight: the result of `graph` on the weights numbered `sources`."""

    graph: str
    sources: tuple[int, ...]
    value: Buffer


def covers(folds: Sequence[Fold], source: int, shape: tuple[int, ...]) -> bool:
    """Whether every element of the weight numbered `source` can be found in the pieces."""
    seen = np.zeros(math.prod(shape) + 1, np.bool_)
    for fold in folds:
        if (origins := _origins(fold, source)) is not None:
            seen[origins] = True
    return bool(seen[:-1].all())


def put_together(pieces: Sequence[Piece], source: int, shape: tuple[int, ...], dtype: DType) -> Array:
    flat = aligned_empty((math.prod(shape) + 1,), dtype)
    for piece in pieces:
        if (origins := _origins(piece, source)) is not None:
            with reading(values := piece.value.borrow()):
                flat[origins] = values
    return flat[:-1].reshape(shape)


def rearranges(graph: Graph) -> bool:
    return all(node.name in _REARRANGING for node in graph.nodes)


def _origins(piece: Piece | Fold, source: int) -> Array | None:
    """For each element of a piece of the source, its position there, or -1 if it comes from another weight."""
    if source in piece.sources and rearranges(graph := parse_graph(piece.graph)):
        return _moved_positions(graph, piece.sources.index(source))
    return None


def _moved_positions(graph: Graph, input_number: int) -> Array:
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        shape = bind_lengths(node.shape, {})
        if node is graph.inputs[input_number]:
            values[node] = np.arange(math.prod(shape)).reshape(shape)
        elif node.primitive.reference is None:
            values[node] = np.broadcast_to(np.intp(-1), shape)
        else:
            values[node] = node.primitive.reference(node.attributes, *(values[each] for each in node.operands))
    return values[graph.outputs[0]]
