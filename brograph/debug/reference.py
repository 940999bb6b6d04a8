"""What NumPy makes of part of a graph, and whether another result is the same but for rounding.

No fixed tolerance can tell that. A sum whose terms cancel is all rounding error, and a comparison or an `argmax` after
a product may go either way. So where a result fails the tolerance, the reference runs again with each inexact operation
moved by as much as rounding could move it, and an element may be as far off as that takes it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from brograph.ir import dtypes
from brograph.ir.graph import Graph, in_order
from brograph.ir.interpret import Lengths, prepared, run_reference
from brograph.ir.node import Array, Kind, Node
from brograph.ir.primitives.control import lengths_in

# In units of the dtype's epsilon. Halves are only ever rounded to, never computed in.
_TOLERANCE, _HALF_TOLERANCE = 64, 1
# Likewise: how far one sum or one function such as `exp` may be from the reference.
_ROUNDING = 16
_RANDOM_TRIALS = 4
# Elementwise primitives that cost more than a division are approximations.
_MAX_EXACT_COST = 8

_Adjust = Callable[[Node, list[Any], Any], Any]


@dataclass(frozen=True)
class Mismatch:
    """Where two arrays differ by more than rounding explains. `position` is that of the first such element."""

    count: int
    size: int
    position: tuple[int, ...]
    got: Any
    expected: Any

    def __str__(self) -> str:
        return (
            f"{self.count} of {self.size} elements differ. "
            f"The first, at {list(self.position)}, is {self.got!s} where eager gives {self.expected!s}"
        )


class Reference:
    """The values of `wanted`, computed from those that are `known`. There are no composites between the two."""

    def __init__(
        self,
        known: Mapping[Node, Array],
        wanted: Sequence[Node],
        symbols: Mapping[str, int],
        whole: Graph | None = None,
    ) -> None:
        """If they are the outputs of a `whole` graph, that finds and checks lengths too."""
        self._nodes = in_order([*(whole.definers if whole else ()), *wanted], known)
        self._wanted, self._given, self._whole = wanted, symbols, whole
        used = {*wanted, *(operand for node in self._nodes for operand in node.operands)}
        self._known = {node: known[node] for node in used if node in known}
        self.values = self._run(lambda node, operands, value: value)

    def mismatch(self, number: int, got: Array) -> Mismatch | None:
        expected = self.values[number]
        if got.shape != expected.shape:
            return Mismatch(got.size, got.size, (), f"of shape {got.shape}", expected.shape)
        wrong = distance(got, expected) > _tolerance(expected)
        if wrong.any():
            wrong &= distance(got, expected) > _tolerance(expected) + 2 * self._spreads[number]
        if not wrong.any():
            return None
        first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        return Mismatch(int(wrong.sum()), wrong.size, first, got[first], expected[first])

    def nan_origin(self, number: int) -> Node | None:
        """Follows a value's NaN back to the node that makes it, or to the known one that brings it."""
        node = self._wanted[number]
        if not has_nan(self.values[number]):
            return None
        tainted = {each for each, value in self._known.items() if has_nan(value)}

        def note(each: Node, operands: list[Any], value: Any) -> Any:
            if has_nan(value):
                tainted.add(each)
            return value

        self._run(note)
        while node not in self._known and not tainted.isdisjoint(node.operands):
            node = next(operand for operand in node.operands if operand in tainted)
        return node

    @functools.cached_property
    def _spreads(self) -> list[Array]:
        """How far rounding alone could move each element."""
        random = np.random.default_rng(0)
        # The moves of two operations can cancel if they go the same way, so they also take turns.
        directions = [_in_turn(1), _in_turn(-1), _in_turn(1, -1), _in_turn(-1, 1)]
        directions += [lambda shape: random.choice(np.array([-1, 1], np.int8), shape)] * _RANDOM_TRIALS
        spreads = [np.zeros(value.shape) for value in self.values]
        for direction in directions:
            try:
                moved = self._run(functools.partial(self._moved, direction))
            except (IndexError, ValueError):  # An index or a length that is computed from floats was moved too far.
                continue
            for spread, value, other in zip(spreads, self.values, moved, strict=True):
                if other.shape == value.shape:
                    np.maximum(spread, distance(other, value), out=spread)
        return spreads

    def _moved(self, direction: Callable[[Any], Any], node: Node, operands: list[Any], value: Any) -> Any:
        if node.name == "fourier":
            # Each bin takes a share of the error of the largest, however small it is itself.
            step = np.abs(value).max(node.attributes.result_axis, keepdims=True) * np.finfo(node.dtype).eps
            with np.errstate(all="ignore"):
                moves = step * direction(value.shape) * (1 + 1j if node.dtype == dtypes.complex64 else 1)
                return np.asarray(value + moves, node.dtype)
        if node.dtype not in dtypes.WIDE_FLOATS or not _is_inexact(node):
            return value
        magnitude = np.abs(value)
        if node.kind is not Kind.ELEMENTWISE:
            # The error of a sum goes with the size of its terms, not with that of the result.
            magnitude = np.fmax(magnitude, run_reference(node, list(map(_without_signs, operands)), self._symbols))
        step = np.where(np.isfinite(magnitude), magnitude, 0) * (_ROUNDING * np.finfo(node.dtype).eps)
        if node.kind is Kind.KERNEL and step.ndim and step.size:
            # Terms may still cancel, since a quantised weight or a transform's matrix keeps its signs.
            step = np.maximum(step, np.median(step, -1, keepdims=True))
        with np.errstate(all="ignore"):
            return np.asarray(value + step * direction(value.shape), node.dtype)

    def _run(self, adjust: _Adjust) -> list[Array]:
        self._symbols = Lengths(self._given, self._whole)
        return self._evaluate(self._nodes, self._known, self._wanted, adjust)

    def _evaluate(
        self, nodes: Sequence[Node], known: Mapping[Node, Array], wanted: Sequence[Node], adjust: _Adjust
    ) -> list[Array]:
        values: dict[Node, Any] = dict(known)
        unread = Counter([*wanted, *(operand for node in nodes for operand in node.operands)])
        for node in nodes:
            operands = [values[operand] for operand in node.operands]
            if node.name == "loop":
                value: Any = self._loop(node, operands, adjust)
            else:
                value = run_reference(node, operands, self._symbols)
            values[node] = adjust(node, operands, value)
            self._symbols.note(node, values[node])
            for operand in node.operands:
                unread[operand] -= 1
                if not unread[operand]:
                    del values[operand]
        return [values[node] for node in wanted]

    def _loop(self, loop: Node, operands: list[Array], adjust: _Adjust) -> tuple[Array, ...]:
        """Adjusts the nodes of the body as well, since rounding builds up from one step to the next."""
        body = prepared(loop.attributes.body.graph)
        carries, captured = operands[: len(body.outputs)], operands[len(body.outputs) :]
        outer = self._symbols
        while carries[-1]:
            self._symbols = Lengths(outer | lengths_in(loop.attributes, (each.shape for each in carries)), body)
            known = dict(zip(body.inputs, carries + captured, strict=True))
            carries = self._evaluate(body.nodes[len(known) :], known, body.outputs, adjust)
        self._symbols = outer
        return tuple(carries)


def has_nan(value: Any) -> bool:
    """`value` is an array, or the tuple of them that a node with several results stands for."""
    if isinstance(value, tuple):
        return any(map(has_nan, value))
    return value.dtype in dtypes.INEXACT and bool(np.isnan(value).any())


def largest_difference(got: Array, expected: Array) -> float:
    return float(distance(got, expected).max(initial=0)) if got.shape == expected.shape else math.inf


def _in_turn(*signs: int) -> Callable[[Any], Any]:
    turns = itertools.cycle(signs)
    return lambda shape: next(turns)


def _is_inexact(node: Node) -> bool:
    if node.kind is Kind.ELEMENTWISE:
        return node.primitive.cost > _MAX_EXACT_COST
    picks = getattr(node.attributes, "combine", None) in ("maximum", "minimum")
    return node.kind in (Kind.REDUCTION, Kind.KERNEL) and not picks


def _without_signs(value: Any) -> Any:
    """Keeps -inf, which hides a key from attention."""
    is_float = isinstance(value, np.ndarray) and value.dtype in dtypes.FLOATS
    return np.where(np.isfinite(value), np.abs(value), value) if is_float else value


def distance(got: Array, expected: Array) -> Array:
    """0 between equal infinities and between NaNs, and infinite between a NaN and a number."""
    if expected.dtype == dtypes.complex64:
        return np.maximum(distance(got.real, expected.real), distance(got.imag, expected.imag))
    with np.errstate(all="ignore"):
        first, second = got.astype(np.float64), expected.astype(np.float64)
        apart = np.abs(first - second)
    if expected.dtype not in dtypes.FLOATS:
        # Large integers that differ may be equal as floats.
        return np.where(got == expected, 0, np.maximum(apart, 1))
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def _tolerance(expected: Array) -> Array | float:
    if expected.dtype == dtypes.complex64:
        return _tolerance(np.abs(expected))
    if expected.dtype not in dtypes.FLOATS or not expected.size:
        return 0
    magnitude = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
    limits = ml_dtypes.finfo(expected.dtype)
    relative = float(limits.eps) * (_HALF_TOLERANCE if expected.dtype in dtypes.HALVES else _TOLERANCE)
    # The median, so that a few huge values, such as a mask's, do not excuse the rest. Subnormals may be flushed.
    return relative * magnitude + np.median(relative * magnitude) + float(limits.tiny)
