"""Adds up the cotangents that a value gets from its uses, without adding the zeros around slices and gathers."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from brograph.ir import build, lengths
from brograph.ir.lengths import Length
from brograph.ir.node import Node, full
from brograph.ir.primitives.complex import by_parts


class _Piece(NamedTuple):
    """A term that is zero but for `values`, which lie from `start` on along one axis."""

    start: Length
    values: Node


def add_up(terms: Sequence[Node]) -> Node:
    """The sum of one or more nodes of one type. 16-bit floats are added in `float32`."""
    like = terms[0]
    dense, scatters = [], []
    pieces: defaultdict[int, list[_Piece]] = defaultdict(list)
    for term in terms:
        if _updates_zeros(term, "scatter") and term.attributes.combine == "add":
            scatters.append(term)
        elif _updates_zeros(term, "update_slice") and set(term.attributes.steps) == {1}:
            axis, piece = _as_piece(term)
            pieces[axis].append(piece)
        else:
            dense.append(term)
    for axis, along in pieces.items():
        dense += _joined(along, axis, like.shape[axis])
    result, *others = dense or [scatters.pop()]
    for term in others:
        result = by_parts(operator.add, build.widen(result), build.widen(term))
    result = build.convert(result, like.dtype)
    for term in scatters:
        result = term.with_operands((result, *term.operands[1:]))
    return result


def _updates_zeros(term: Node, name: str) -> bool:
    return term.name == name and term.operands[0].name == "full" and term.operands[0].attributes.value == 0.0


def _as_piece(term: Node) -> tuple[int, _Piece]:
    """The last axis that an update does not cover, and its values padded along all the others."""
    values, starts = term.operands[1], term.attributes.starts
    *others, last = [axis for axis in range(term.ndim) if values.shape[axis] != term.shape[axis]] or [0]
    for axis in others:
        values = build.pad(values, axis, starts[axis], term.shape[axis] - starts[axis] - values.shape[axis])
    return last, _Piece(starts[last], values)


def _joined(pieces: list[_Piece], axis: int, length: Length) -> list[Node]:
    """Concatenations whose sum is that of the pieces: one, unless pieces may overlap."""
    layers: list[list[Node]] = []
    ends: list[Length] = []
    first = pieces[0].values

    def gap(count: Length) -> list[Node]:
        return [] if count == 0 else [full(0, (*first.shape[:axis], count, *first.shape[axis + 1 :]), first.dtype)]

    # In order of their starts, the layer that has waited longest is the likeliest to have ended.
    turn = 0
    for start, values in sorted(pieces, key=lambda piece: lengths.estimate(piece.start)):
        if not layers or not lengths.at_most(ends[turn], start):
            layers.insert(turn, [])
            ends.insert(turn, 0)
        layers[turn] += [*gap(start - ends[turn]), values]
        ends[turn] = start + values.shape[axis]
        turn = (turn + 1) % len(layers)
    return [build.concat([*layer, *gap(length - end)], axis) for layer, end in zip(layers, ends, strict=True)]
