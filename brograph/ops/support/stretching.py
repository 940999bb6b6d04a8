"""Which of two symbolic lengths may be a 1 that broadcasts, under `loose_lengths`.

Stretching is a stride of 0 or 1, which is nearly free. But it keeps what follows a product out of the product's kernel,
and a length that may be either of two equals no other. So it is left out where it would only serve a degenerate size.
"""

import functools
from collections import deque
from typing import NamedTuple

from brograph.ir import lengths, namesakes
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node
from brograph.ir.primitives.products import is_product
from brograph.ir.requirements import holds, require_equal, require_one_or

_MOST_VISITED = 1024


class Side(NamedTuple):
    """One or more operands, and the shape that they broadcast to. Two that meet have one rank."""

    shape: Shape
    nodes: tuple[Node, ...]


def follows_product(*nodes: Node) -> bool:
    """Whether a product leads to any of them, or very much else."""
    seen, waiting = set(nodes), deque(nodes)
    while waiting and len(seen) < _MOST_VISITED:
        node = waiting.popleft()
        if is_product(node):
            return True
        waiting += [operand for operand in node.operands if operand not in seen]
        seen.update(node.operands)
    return bool(waiting)


def joint_length(first: Side, second: Side, axis: int, message: str, for_product: bool) -> Length:
    """What two different lengths, of which neither is the int 1, broadcast to. A product reads through any stride."""
    a, b = first.shape[axis], second.shape[axis]
    costly = [not for_product and follows_product(*side.nodes) for side in (first, second)]
    if (holds(a, b) and holds(b, a)) or ((for_product or any(costly)) and namesakes.agree(a, b)):
        stretches = [False, False]
    else:
        stretches = [_may_stretch(first, second, axis, costly[0]), _may_stretch(second, first, axis, costly[1])]
    if not any(stretches):
        require_equal(a, b, message)
        return min((a, b), key=lambda length: (not isinstance(length, int), len(str(length))))
    namesakes.note_stretched(a, b)
    joint = _either(a, b) if all(stretches) else b if stretches[0] else a
    for length in (a, b):
        (require_one_or if can_be_one(length, joint) else require_equal)(length, joint, message)
    return joint


def can_be_one(length: Length, other: Length) -> bool:
    """Whether `length` may be 1 while `other` is not."""
    return not (isinstance(length, int) or _unclamped(length) == _unclamped(other) or holds(2, length))


def _unclamped(length: Length) -> Length:
    """`n` for `min(n, 512)`, since the two are 1 together."""
    atom = lengths.as_atom(length)
    if atom is not None and atom.kind == "min":
        for limit, inner in (atom.operands, atom.operands[::-1]):
            if isinstance(limit, int) and limit > 1:
                return _unclamped(inner)
    return length


def _may_stretch(side: Side, other: Side, axis: int, is_costly: bool) -> bool:
    length, wanted = side.shape[axis], other.shape[axis]
    if not can_be_one(length, wanted) or holds(wanted, 1):
        return holds(length, 1) and can_be_one(length, wanted)
    if not is_costly or holds(length, 1) or _is_repeated(side, other):
        return True
    # A mask or a bias does not set the length of what it is applied to, and nor does another branch of one network.
    return not _is_repeated(other, side) and _are_unrelated(length, wanted) and not isinstance(wanted, int)


def _is_repeated(side: Side, other: Side) -> bool:
    return any(own == 1 != wanted for own, wanted in zip(side.shape, other.shape, strict=True))


def _are_unrelated(first: Length, second: Length) -> bool:
    return lengths.symbols_of(first).isdisjoint(lengths.symbols_of(second))


def _either(first: Length, second: Length) -> Length:
    """The one that is not 1. Of two lengths in the same symbols it is always the same one, so forms stay small."""
    ours, theirs = _candidates(first), _candidates(second)
    if all(_are_unrelated(a, b) for a in ours for b in theirs if a != b):
        return _not_one(sorted(ours | theirs, key=str))
    if len(ours) == len(theirs) and holds(first, second) != holds(second, first):
        return second if holds(first, second) else first
    return min((first, second), key=lambda length: (-len(_candidates(length)), len(str(length))))


def _not_one(candidates: list[Length]) -> Length:
    """Of lengths that are each 1 or that. The product is there for a 0."""
    return lengths.minimum(functools.reduce(lengths.maximum, candidates), lengths.product(candidates))


def _candidates(length: Length) -> set[Length]:
    """What `_not_one` made `length` of, or else itself."""
    atom = lengths.as_atom(length)
    for operand in atom.operands if atom is not None and atom.kind == "min" else ():
        if _not_one(found := sorted(_maxima(operand), key=str)) == length:
            return set(found)
    return {length}


def _maxima(length: Length) -> list[Length]:
    atom = lengths.as_atom(length)
    if atom is None or atom.kind != "max" or any(isinstance(each, int) for each in atom.operands):
        return [length]
    return [leaf for operand in atom.operands for leaf in _maxima(operand)]
