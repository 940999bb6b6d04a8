"""From integer tensors to lengths: numbers where the value can be had now, and otherwise symbolic ones."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes, lengths, scopes
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import leaves, reductions, running, updates
from brograph.ir.primitives.control import make_length
from brograph.ir.requirements import require_at_most
from brograph.tensor.capture import TracerError
from brograph.tensor.tensor import Tensor, asarray

# How far back an element is followed. Arithmetic on shapes is shallow, and what lies deeper is measured.
_DEPTH = 24


class _Element(NamedTuple):
    """One that only a run can compute."""

    node: Node
    position: int


def value_now(node: Node) -> np.ndarray[Any, Any] | None:
    """None if it depends on what is being traced."""
    if scopes.current() is not None and _reads_an_input(node):
        return None
    try:
        return Tensor(node).numpy()
    except TracerError:
        if scopes.current() is None:
            raise
        return None


def _reads_an_input(node: Node) -> bool:
    """Far quicker than trying to compute it, since the first path back nearly always ends at one."""
    seen, pending = {node}, [node]
    while pending and pending[-1].name != "input":
        operands = [each for each in pending.pop().operands[::-1] if each not in seen]
        seen.update(operands)
        pending += operands
    return bool(pending)


def positive_part(count: Node) -> Length:
    """`max(count, 0)`, for a 0-d integer."""
    found = _length_or_element(count)
    return _measured(found, 1) if isinstance(found, _Element) else lengths.maximum(found, 0)


def signed_length(count: Node) -> Length:
    found = _length_or_element(count)
    return _measured(found, 1) - _measured(found, -1) if isinstance(found, _Element) else found


def unsigned_length(count: Node, message: str) -> Length:
    """As `signed_length`, but a plain name if it has to be measured. A run then refuses one that is negative."""
    found = _length_or_element(count)
    if not isinstance(found, _Element):
        return found
    require_at_most(_measured(found, -1), 0, message)
    return _measured(found, 1)


def true_positions(flags: Node) -> Node:
    """The ascending positions in the flattened `flags` at which it is true."""
    if (known := value_now(flags)) is not None:
        return asarray(np.flatnonzero(known), dtype=dtypes.int64)._node
    flat = build.reshape(flags, (flags.size,))
    ones = build.convert(flat, dtypes.int64)
    count = _remembered((flags, "count"), lambda: build.reshape(reductions.reduce(ones, combine="add", axes=(0,)), ()))
    # The others all go to one more place at the end.
    places = build.where(flat, running.running_sum(ones, axis=0, reverse=False) - 1, count)
    room = leaves.empty(shape=(count + 1,), dtype=dtypes.int64)
    return build.narrow(
        updates.scatter(room, places, leaves.iota(length=flags.size), axis=0, combine="set"), 0, 0, count
    )


def true_indices(flags: Node) -> list[Node]:
    """`true_positions`, as an index for each axis."""
    positions = true_positions(flags)
    indices = []
    for length in flags.shape[:0:-1]:
        # Where a length is 0 there are no positions.
        divisor = lengths.maximum(length, 1)
        indices.append(positions % divisor)
        positions = positions // divisor
    return [positions, *indices[::-1]]


def _remembered(key: Any, count: Callable[[], Node]) -> Length:
    scope = scopes.current()
    assert scope is not None
    if (length := scope.recall(key)) is None:
        scope.remember(key, length := make_length(count()))
    return length


def _measured(element: _Element, sign: int) -> Length:
    def count() -> Node:
        node, position = element
        value = build.reshape(build.narrow(build.reshape(node, (node.size,)), 0, position, 1), ())
        if node.dtype == dtypes.uint64:
            value = elementwise("minimum", value, 2**63 - 1)
        value = build.convert(value, dtypes.int64)
        return value if sign > 0 else full(0, (), dtypes.int64) - elementwise("maximum", value, 1 - 2**63)

    return _remembered((element, sign), count)


def _length_or_element(count: Node) -> Length | _Element:
    found = _followed(count, 0, _DEPTH, {})
    known = value_now(count) if isinstance(found, _Element) else None
    return found if known is None else int(known)


def _followed(node: Node, position: int, depth: int, seen: dict[_Element, Length | _Element]) -> Length | _Element:
    """An element as a length, if it follows from constants and shapes, and otherwise where it first came to be.

    So a shape that was put together in a tensor keeps its fixed lengths, and each use of one value gets one name.
    """
    element = _Element(node, position)
    if element not in seen:
        is_fixed = depth and all(isinstance(each.size, int) for each in (node, *node.operands))
        found = _one_back(node, position, partial(_followed, depth=depth - 1, seen=seen)) if is_fixed else None
        seen[element] = element if found is None else found
    return seen[element]


def _one_back(node: Node, position: int, follow: Callable[..., Any]) -> Length | _Element | None:
    name, operands, attributes = node.name, node.operands, node.attributes
    if name == "constant" and node.dtype in (*dtypes.INTEGERS, dtypes.bool_, dtypes.float32):
        return _whole(attributes.buffer.peek().flat[position].item())
    if name == "full":
        is_exact = node.dtype not in dtypes.INEXACT or isinstance(attributes.value, float)
        return _whole(attributes.value) if is_exact else None
    if name == "reshape":
        return follow(operands[0], position)
    if name in ("slice", "broadcast", "permute", "concat"):
        sizes: Any = [each.size for each in operands]
        if sum(sizes) > 4096 or not all(isinstance(each, int) for each in getattr(attributes, "starts", ())):
            return None
        # Moving the elements' own numbers shows where each comes from.
        numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        assert node.primitive.reference is not None
        shapes: Any = [each.shape for each in operands]
        moved = node.primitive.reference(attributes, *map(np.reshape, numbers, shapes))
        number = int(moved.flat[position])
        which = int(np.searchsorted(np.cumsum(sizes), number, "right"))
        return follow(operands[which], number - sum(sizes[:which]))
    if name == "gather" and node.ndim == 1:
        index = follow(operands[1], position)
        return (
            follow(operands[0], index)
            if isinstance(index, int) and _less(-1, index) and _less(index, operands[0].size)
            else None
        )
    if name == "check":
        return follow(operands[0], position) if follow(operands[1], position) == 1 else None
    if name == "where":
        condition = follow(operands[0], position)
        return follow(operands[1 if condition else 2], position) if isinstance(condition, int) else None
    if name == "convert" and operands[0].dtype in dtypes.SIGNED and node.dtype in dtypes.SIGNED:
        return _converted(follow(operands[0], position), operands[0], node)
    if name in _EXACT and (operands[0].dtype in (dtypes.int64, dtypes.bool_) or name == "equal"):
        values = [follow(each, position) for each in operands]
        result = None if any(isinstance(each, _Element) for each in values) else _EXACT[name](*values)
        is_kept = result is not None and (node.dtype == dtypes.int64 or result in (0, 1))
        return result if is_kept and (not isinstance(result, int) or -(2**63) <= result < 2**63) else None
    return None


def _whole(value: Any) -> Length | None:
    """Small whole floats are followed too, since a comparison may ask whether a scale is 1."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 256 else None
    return None if isinstance(value, complex) else value + 0


def _converted(value: Length | _Element, source: Node, result: Node) -> Length | _Element | None:
    if result.dtype.itemsize >= source.dtype.itemsize:
        return value
    lowest, highest = map(int, dtypes.extremes(result.dtype))
    if isinstance(value, _Element | int) or result.dtype != dtypes.int32:
        return value if isinstance(value, int) and lowest <= value <= highest else None
    require_at_most(value, highest, f"the length {value} does not fit an int32")
    return value


def _decided(holds: bool, fails: bool) -> int | None:
    return 1 if holds else 0 if fails else None


def _less(first: Length, second: Length) -> int | None:
    return _decided(lengths.at_most(first + 1, second), lengths.at_most(second, first))


_EXACT: dict[str, Callable[..., Length | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": lengths.minimum,
    "maximum": lengths.maximum,
    "less": _less,
    "less_equal": lambda first, second: _less(first, second + 1),
    "equal": lambda first, second: _decided(first == second, bool(_less(first, second) or _less(second, first))),
    "bitwise_and": lambda *both: both[0] & both[1] if all(isinstance(each, int) for each in both) else None,
}
