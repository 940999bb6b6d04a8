"""Lowers the nodes of a group to the ops of a kernel's body.

Every length, stride and scalar becomes an argument, so the ops are the same for any sizes. Lowering recurses, but only
within one root, whose depth fusion bounds.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brograph.codegen.units import SCRATCH_HEADER, KernelSpec, Launch, Op, Pointer
from brograph.ir import dtypes, lengths
from brograph.ir.dtypes import DType, bool_, int64
from brograph.ir.indexing import STRIDED_VIEWS, Strided, digits, strided_view
from brograph.ir.lengths import Atom, Length, Shape, product
from brograph.ir.node import Node
from brograph.ir.primitives.bytes import looks_up_codes
from brograph.ir.primitives.elementwise import Check
from brograph.ir.schedule.groups import Group, is_whole_vectors

# A piece of a concatenation with these bounds is better read by the loop's own index, which can be cut to suit it.
_ALIGNED = 16
# A value that is repeated so many times can be spread over the lanes of a vector.
_SPREAD = (2, 4, 8)
# The most lanes of any vector.
_WIDEST = 64
_BOUNDED = {"maximum": "at_least", "minimum": "at_most"}


def loop_index(name: str, extent: Length) -> Length:
    """As `lengths.index`, but also a variable if `extent` is 1: a vector's lanes must stay apart."""
    return lengths.of_atom(Atom("index", (extent,), name))


class KernelBody:
    def __init__(self, group: Group, loops: Sequence[str], aligned: str | None = None) -> None:
        """`loops` names the indices, the outermost first. Vectors of `aligned` start at multiples of their lanes."""
        self.group, self._aligned = group, aligned
        self.ops: list[Op] = []
        self.arguments: dict[str, Pointer | Length] = {}
        self.sizes: set[str] = set()
        self.checks: list[Check] = []
        # The value of each root at the current position, once it has one.
        self.roots: dict[Node, int] = {}
        # What each loop index is divided by, and its strides in the buffers that are read.
        self.divisors: dict[str, list[Length]] = {name: [] for name in loops}
        self.strides: dict[str, list[Length]] = {name: [] for name in loops}
        self._loops = list(loops)
        self._stored = {*group.reads, *group.roots}
        self._depths: list[int] = []
        self._known: dict[Any, int] = {}
        self._pointers: dict[Pointer, str] = {}
        self._computed_indices: dict[str, int] = {}
        # The ops that give the positions at which gathers read and scatters write.
        self.lookups: list[int] = []

    def add(self, name: str, dtype: DType, *operands: int, detail: Any = None) -> int:
        op = Op(name, dtype, operands, detail)
        if op not in self._known:
            self._known[op] = len(self.ops)
            self.ops.append(op)
            own = self._loops.index(detail) if name == "index" else -1
            self._depths.append(max([own, *(self._depths[operand] for operand in operands)]))
        return self._known[op]

    def launch(
        self,
        spec: KernelSpec,
        tasks: Length,
        sizes: Mapping[str, Length],
        others: Mapping[str, Pointer | Length],
        scratch_bytes: Length = SCRATCH_HEADER,
        shards: Length = 1,
    ) -> Launch:
        """Adds the template's own arguments to those of the body."""
        arguments, flushes = {**self.arguments, **sizes, **others}, self.group.flushes_subnormals
        return Launch(spec, arguments, self.sizes | set(sizes), tasks, scratch_bytes, self.checks, flushes, shards)

    def compute(self, root: Node, position: Length) -> int:
        """The value of a root, which the group's later roots then read."""
        if root in self.group.reordered:
            value = self.value(root.operands[0], position)
        else:
            value = self._computed(root, position, None)
        self.roots[root] = value
        return value

    def store_root(self, root: Node, position: Length) -> int:
        if root in self.group.reordered:
            strides = dict(zip(root.attributes.axes, Strided.contiguous(root.shape).strides, strict=True))
            position = Strided(root.operands[0].shape, tuple(strides[axis] for axis in range(root.ndim))).at(position)
        return self.store(root, position, self.roots[root])

    def store(self, node: Node, position: Length, value: int, combine: str = "set", guard: int | None = None) -> int:
        pointer, offset = self._address(node, position)
        return self.add("store", node.dtype, offset, value, *_optional(guard), detail=(pointer, combine))

    def value(self, node: Node, position: Length, guard: int | None = None) -> int:
        """The element of `node` at `position`, which need be inside it only where `guard` holds."""
        if node in self.roots:
            return self.roots[node]
        if node in self._stored:
            pointer, offset = self._address(node, position)
            return self.add("load", node.dtype, offset, *_optional(guard), detail=pointer)
        if node.name == "full":  # Never shared, or the kernel would depend on which scalars happen to be equal.
            return self._full(node)
        key = (node, position, guard)
        if key not in self._known:
            self._known[key] = self._computed(node, position, guard)
        return self._known[key]

    def integer(self, value: Length) -> int:
        """An expression in lengths and loop indices, summed from the outermost loop inwards so that parts hoist."""
        if not lengths.indices_of(value):
            return self._size(value)
        terms = []
        for atoms, coefficient in lengths.by_index(value).items():
            factors = [*map(self._atom, atoms), *([] if atoms and coefficient == 1 else [self._size(coefficient)])]
            terms.append(self._folded("multiply", factors))
        return self._folded("add", terms)

    def looked_up(
        self, table: Shape, axis: int, positions: Node, position: Length, guard: int | None
    ) -> tuple[Length, int | None]:
        """Where a gather reads or a scatter writes, kept inside `table`, and the guard that this needs."""
        length, unit = table[axis], product(table[axis + 1 :])
        chosen = self.add("bitcast", dtypes.uint64, self.value(positions, position, guard))
        last = self.add("bitcast", dtypes.uint64, self._size(length - 1))
        self.lookups.append(self.add("bitcast", int64, self.add("minimum", dtypes.uint64, chosen, last)))
        along = self._new_index(self.lookups[-1], length)
        if not lengths.at_most(1, length):
            guard = self._both(
                guard, self.add("less", bool_, self.add("constant", int64, detail=0), self._size(length))
            )
        before, _, after = _around(position, positions.shape, axis)
        return (before * length + along) * unit + after, guard

    def looks_up_along(self, loop: str) -> bool:
        """Whether a position that a gather or a scatter looks up changes with each step of `loop`."""
        return any(self.is_inside(op, loop) for op in self.lookups)

    def is_inside(self, op: int, loop: str) -> bool:
        """Whether `loop` is the innermost with which an op changes."""
        return self._depths[op] == self._loops.index(loop)

    def load_steps(self, loop: str) -> dict[int, Length | None]:
        """How far each load moves with a step of `loop`, or None if that varies or is not known."""
        steps: list[Length | None] = []
        for op in self.ops:
            own = [steps[operand] for operand in op.operands]
            step: Length | None = None
            if all(each == 0 for each in own):
                step = int(op.name == "index" and op.detail == loop)
            elif op.dtype == int64 and op.name in ("add", "multiply") and 0 in own:
                other, step = self.ops[op.operands[own.index(0)]], own[1 - own.index(0)]
                if op.name == "multiply" and step is not None:
                    factor = self.arguments[other.detail] if other.name == "word" else None
                    step = step * factor if isinstance(factor, int | lengths.Sym) else None
            steps.append(step)
        return {number: steps[op.operands[0]] for number, op in enumerate(self.ops) if op.name == "load"}

    def _new_index(self, op: int, extent: Length) -> Length:
        """A variable for the value of `op`, which is below `extent` wherever it is used."""
        name = f"computed{op}"
        self._computed_indices[name] = op
        return loop_index(name, extent)

    def _computed(self, node: Node, position: Length, guard: int | None) -> int:
        if node.name in STRIDED_VIEWS:
            base, layout = strided_view(node, _Besides(self._stored, node))
            at = layout.at(position)
            return self.value(base, at + _known_inside(node, position) if base.name in STRIDED_VIEWS else at, guard)
        if node.name == "full":
            return self._full(node)
        if node.name == "iota":
            return self.integer(position)
        if node.name == "concat":
            return self._concat(node, position, guard)
        if node.name == "gather":
            table, positions = node.operands
            if looks_up_codes(node, self._stored):
                pointer, _ = self._address(strided_view(table, self._stored)[0], 0)
                return self.add(
                    "look_up", node.dtype, self.value(positions.operands[0], position, guard), detail=pointer
                )
            return self.value(table, *self.looked_up(table.shape, node.attributes.axis, positions, position, guard))
        if node.name in _BOUNDED and node.dtype in dtypes.WIDE_FLOATS and node.operands[1].name == "full":
            return self._bounded(node, self.value(node.operands[0], position, guard))
        operands = [self.value(operand, position, guard) for operand in node.operands]
        if node.name == "copy":
            return operands[0]
        if node.name == "reduce":
            return self.add("reduce", node.dtype, *operands, detail=node.attributes.combine)
        if node.name == "check":
            value, valid = operands
            if guard is not None:
                valid = self.add("bitwise_or", bool_, valid, self.add("bitwise_not", bool_, guard))
            self.checks.append(node.attributes)
            return self.add("check", node.dtype, value, valid, detail=len(self.checks))
        return self.add(node.name, node.dtype, *operands)

    def _bounded(self, node: Node, value: int) -> int:
        """NaN and the sign of zero take most of a maximum's instructions, and a known bound rules out one or both."""
        bound = node.operands[1].attributes.value
        if dtypes.bits_of(bound, node.dtype) == 0:
            return self.add(node.name, node.dtype, value, self.add("constant", node.dtype, detail=0))
        is_plain = abs(bound) >= np.finfo(node.dtype).smallest_normal
        return self.add(_BOUNDED[node.name] if is_plain else node.name, node.dtype, value, self._full(node.operands[1]))

    def _concat(self, node: Node, position: Length, guard: int | None) -> int:
        axis = node.attributes.axis
        before, along, after = _around(position, node.shape, axis)
        unit, index = product(node.shape[axis + 1 :]), self.integer(along)
        # Where no vector lies in two pieces, its lanes need no mask.
        grain = self._grain(along, [piece.shape[axis] for piece in node.operands])
        compared = self.add("coarse", int64, index, detail=grain) if grain > 1 else index
        start: Length = 0
        reached, result = None, -1
        for number, piece in enumerate(node.operands):
            length = piece.shape[axis]
            inside = self._both(guard, reached)
            is_early = self.add("precedes", bool_, compared, self._size((start + length) // grain))
            if number + 1 < len(node.operands):
                inside = self._both(inside, is_early)
            within = along - start
            if start % _ALIGNED != 0 or length % _ALIGNED != 0:
                # An index of its own is known to stay inside the piece, so the divisions of a view cancel.
                within = self._new_index(self.add("add", int64, index, self._size(-start)), length)
            value = self.value(piece, lengths.recombine((before * length + within) * unit + after), inside)
            result = value if reached is None else self.add("where", node.dtype, reached, value, result)
            start = start + length
            reached = self.add("bitwise_not", bool_, is_early)
        return result

    def _grain(self, along: Length, pieces: Sequence[Length]) -> int:
        """A power of two that divides each length of `pieces`, if `along` is the aligned index, and else 1."""
        fixed = [length for length in pieces if isinstance(length, int)]
        return math.gcd(_WIDEST, *fixed) if self._is_aligned(along) and len(fixed) == len(pieces) else 1

    def _is_aligned(self, value: Length) -> bool:
        index = lengths.as_atom(value)
        return index is not None and (index.kind, index.name) == ("index", self._aligned)

    def _full(self, node: Node) -> int:
        value = node.attributes.value
        if node.dtype in dtypes.INEXACT:
            return self._word(dtypes.bits_of(value, node.dtype), node.dtype, is_size=False)
        if node.dtype == bool_:
            return self.add("constant", bool_, detail=value)
        return self._word(value, node.dtype, is_size=True)

    def _size(self, value: Length) -> int:
        if ("size", value) not in self._known:
            self._known["size", value] = self._word(value, int64, is_size=True)
        return self._known["size", value]

    def _word(self, value: Length, dtype: DType, is_size: bool) -> int:
        name = f"{'size' if is_size else 'scalar'}{len(self.arguments)}"
        self.arguments[name] = value
        if is_size:
            self.sizes.add(name)
        return self.add("word", dtype, detail=name)

    def _address(self, node: Node, position: Length) -> tuple[str, int]:
        """A pointer, which takes up the part of `position` that no loop changes, and the rest."""
        terms = lengths.by_index(position)
        pointer = Pointer(node, terms.get((), 0))
        if pointer not in self._pointers:
            self._pointers[pointer] = name = f"buffer{len(self.arguments)}"
            self.arguments[name] = pointer
        for atoms, stride in terms.items():
            if len(atoms) == 1 and atoms[0].name in self.strides:
                self.strides[atoms[0].name].append(stride)
        rest = position - pointer.offset
        return self._pointers[pointer], self.add("constant", int64, detail=0) if rest == 0 else self.integer(rest)

    def _atom(self, atom: Atom) -> int:
        if atom.kind == "index":
            return (
                self._computed_indices[atom.name]
                if atom.name in self._computed_indices
                else self.add("index", int64, detail=atom.name)
            )
        dividend, divisor = atom.operands
        if self._is_spread(atom):
            return self.add("coarse", int64, self.integer(dividend), detail=divisor)
        whole, period = lengths.as_atom(dividend), divisor
        if whole is not None and self._is_spread(whole):
            period *= whole.operands[1]
            whole = lengths.as_atom(whole.operands[0])
        if whole is not None and whole.name in self.divisors:
            self.divisors[whole.name].append(period)
        # Arithmetic may be hoisted out of a loop that runs no times, where a length can be 0.
        position, length = self.integer(dividend), self._size(lengths.maximum(divisor, 1))
        if not lengths.at_most(0, dividend):
            return self.add("remainder" if atom.kind == "%" else "floor_divide", int64, position, length)
        quotient = self.add("quotient", int64, position, length, self.add("multiplier", int64, length))
        return self.add("modulo", int64, position, length, quotient) if atom.kind == "%" else quotient

    def _is_spread(self, atom: Atom) -> bool:
        if atom.kind != "//":
            return False
        # Other kernels cut their loops at a large divisor, which a product's cannot.
        is_head = self.group.kind == "matmul" and is_whole_vectors(atom.operands[1])
        return (atom.operands[1] in _SPREAD or is_head) and self._is_aligned(atom.operands[0])

    def _folded(self, name: str, operands: list[int]) -> int:
        result, *others = sorted(operands, key=self._depths.__getitem__)
        for other in others:
            result = self.add(name, int64, result, other)
        return result

    def _both(self, first: int | None, second: int | None) -> int | None:
        if first is None or second is None:
            return second if first is None else first
        return self.add("bitwise_and", bool_, first, second)


class _Besides:
    """A set without one of its members: a root is computed from what lies behind it."""

    def __init__(self, nodes: set[Node], left_out: Node) -> None:
        self.nodes, self.left_out = nodes, left_out

    def __contains__(self, node: object) -> bool:
        return node is not self.left_out and node in self.nodes


def _known_inside(view: Node, position: Length) -> Length:
    """0, as a term that gives the index along a slice's last axis the extent of the axis that it is cut from.

    Only a requirement says that the one is no longer than the other, and the divisions of a view could not cancel.
    """
    if view.name != "slice" or not view.shape or (view.attributes.starts[-1], view.attributes.steps[-1]) != (0, 1):
        return 0
    (source,), length = view.operands, view.shape[-1]
    index = None if lengths.at_most(length, source.shape[-1]) else lengths.as_atom(position % length)
    if index is None or index.kind != "index" or source.name != "reshape":
        return 0
    return loop_index(index.name, source.shape[-1]) - lengths.of_atom(index)


def _around(position: Length, shape: Shape, axis: int) -> list[Length]:
    """A position in the axes before `axis`, in that one, and in those after it."""
    before, after = product(shape[:axis]), product(shape[axis + 1 :])
    found = digits(position, [shape[axis], after] if before == 1 else [before, shape[axis], after])
    return [0, *found] if before == 1 else found


def _optional(operand: int | None) -> tuple[int, ...]:
    return () if operand is None else (operand,)
