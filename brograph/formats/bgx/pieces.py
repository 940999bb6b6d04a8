"""Weights that a plan uses only in rearranged pieces, such as the two halves of a gate's matrix.

The pieces are stored, as derived weights, and the whole is put together again if something asks for it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from brograph.ir.buffer import Buffer, aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.interpret import bind_lengths
from brograph.ir.node import Array, Node
from brograph.ir.text import parse_graph
from brograph.system.mapping import reading

# The primitives that only move their operands' elements.
_REARRANGING = frozenset({"input", "reshape", "permute", "slice", "concat", "copy"})


class Piece(NamedTuple):
    """A derived weight: the result of `graph` on the weights numbered `sources`."""

    graph: str
    sources: tuple[int, ...]
    value: Buffer


def covers(pieces: Sequence[Piece], source: int, shape: tuple[int, ...]) -> bool:
    """Whether every element of the weight numbered `source` can be found in the pieces."""
    seen = np.zeros(math.prod(shape) + 1, np.bool_)
    for _, origins in _origins(pieces, source):
        seen[origins] = True
    return bool(seen[:-1].all())


def put_together(pieces: Sequence[Piece], source: int, shape: tuple[int, ...], dtype: DType) -> Array:
    flat = aligned_empty((math.prod(shape) + 1,), dtype)
    for piece, origins in _origins(pieces, source):
        with reading(values := piece.value.borrow()):
            flat[origins] = values
    return flat[:-1].reshape(shape)


def _origins(pieces: Sequence[Piece], source: int) -> Iterator[tuple[Piece, Array]]:
    """For each element of each piece, its position in the source, or -1 if it comes from another weight."""
    for piece in pieces:
        if source in piece.sources:
            graph = parse_graph(piece.graph)
            if all(node.name in _REARRANGING for node in graph.nodes):
                yield piece, _moved_positions(graph, piece.sources.index(source))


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
