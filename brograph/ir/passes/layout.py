"""Leaves values in the order that products give them, which makes a convolutional network channels-last throughout.

A permutation that follows a product is moved after whatever comes next, until it meets its inverse and cancels. So is
any other that is sure to meet one, as that of an image which arrives with its channels last.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from brograph.ir import build
from brograph.ir.dtypes import uint8
from brograph.ir.graph import Graph
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Kind, Node
from brograph.ir.primitives import views

Axes = tuple[int, ...]

_MOVABLE = frozenset(
    {"reduce", "slice", "broadcast", "concat", "gather", "windows", "reshape", "scatter", "update_slice", "pool"}
)


def choose_layouts(graph: Graph) -> Graph:
    if not any(map(_moves_last_axis, graph.nodes)):
        return graph
    # Values whose order is that of a product's result.
    settled: set[Node] = set()
    undone = _undone_later(graph)
    # Values that no product leads to, such as an optimiser's moments. They are read and written in the user's order.
    given: set[Node] = set()

    def rule(written: Node, new: Mapping[Node, Node]) -> Node:
        node = written.with_operands(tuple([new[operand] for operand in written.operands]))
        if _fixes_layout(written):
            settled.add(node)
            return node
        if node.name == "permute" and node.operands[0].name == "permute":
            return _unpermuted(node.operands[0], _inverse(node.attributes.axes))
        turned = list(filter(_moves_last_axis, node.operands))
        orders = [each.attributes.axes for each in turned if each.operands[0] in settled]
        orders += [each.attributes.axes for each in turned if each in undone]
        is_held = node.kind is Kind.ELEMENTWISE and any(
            each in given and each.name not in ("broadcast", "full", "permute") for each in node.operands
        )
        # A value for each channel or each pixel has no layout of its own to pass on.
        is_held |= node.name == "broadcast" and sum(length != 1 for length in node.operands[0].shape[1:]) < 2
        if orders and not is_held and (moved := _moved(node, orders[0])) is not None:
            settled.add(moved[0])
            return build.permute(*moved)
        follows = node.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION) and not _moves_last_axis(node)
        if node.primitive.has_epilogue or (follows and not settled.isdisjoint(node.operands)):
            settled.add(node)
        elif given.issuperset(node.operands):
            given.add(node)
        return node

    return graph.rebuilt(rule)


def _moves_last_axis(node: Node) -> bool:
    """Whether it is a permutation that is worth moving: one that keeps the last axis costs nothing where it is."""
    return node.name == "permute" and node.attributes.axes[-1] != node.ndim - 1


def _fixes_layout(node: Node) -> bool:
    return node.name == "copy" and node.operands[0].name == "permute"


def _can_move(node: Node) -> bool:
    if node.name == "windows" and node.dtype == uint8:
        return False  # An integer convolution reads them in place only if the channels are last.
    return node.kind is Kind.ELEMENTWISE or node.name in _MOVABLE


def _undone_later(graph: Graph) -> set[Node]:
    """The nodes from which a permutation can be moved, on every path, into another or into a reduction."""
    found: set[Node] = set()
    results = set(graph.results)
    for node in reversed(graph.nodes):
        if node not in results and all(
            _moves_last_axis(user)
            or user.name == "reduce"
            or (user in found and _can_move(user) and not _fixes_layout(user))
            for user in graph.users[node]
        ):
            found.add(node)
    return found


def _moved(node: Node, axes: Axes) -> tuple[Node, Axes] | None:
    """`node` as a permutation of the same work done on its operands before their permutation by `axes`."""
    if not _can_move(node) or (node.kind is Kind.UPDATE and not _can_update_unpermuted(node, axes)):
        return None
    attributes: Any = node.attributes
    if node.name == "reshape":
        return _split_before(node, axes) or _merged_before(node, axes)
    if node.name == "pool" and axes[attributes.axis + 1] != axes[attributes.axis] + 1:
        return None
    operands = tuple(_unpermuted(operand, axes) for operand in node.operands)
    if node.name == "reduce":
        attributes = attributes._replace(axes=tuple(sorted(axes[axis] for axis in attributes.axes)))
    elif node.name in ("slice", "broadcast", "update_slice"):
        attributes = type(attributes)(*(_in_order(field, axes) for field in attributes))
    elif node.kind is not Kind.ELEMENTWISE:
        attributes = attributes._replace(axis=axes[attributes.axis])
    if node.name == "windows":
        axes = _with_axes_split(axes, [1 + (axis == node.attributes.axis) for axis in range(len(axes))])
    return node.primitive.make(operands, attributes), axes


def _can_update_unpermuted(update: Node, axes: Axes) -> bool:
    """What is updated must not need a copy for it, and a scatter along the last axis has no vectors."""
    whole = update.operands[0]
    is_in_order = whole.name == "full" or (whole.name == "permute" and whole.attributes.axes == axes)
    return is_in_order and (update.name != "scatter" or axes[update.attributes.axis] != update.ndim - 1)


def _split_before(reshape: Node, axes: Axes) -> tuple[Node, Axes] | None:
    """Moves a reshape that only splits axes, such as the channels into groups, or drops those of length 1."""
    (x,) = reshape.operands
    parts = _parts(x.shape, reshape.shape)
    if parts is None:
        return None
    shape = [reshape.shape[axis] for part in _in_order(parts, axes) for axis in part]
    return build.reshape(_unpermuted(x, axes), shape), _with_axes_split(axes, list(map(len, parts)))


def _merged_before(reshape: Node, axes: Axes) -> tuple[Node, Axes] | None:
    """Moves a reshape that only merges axes that are neighbours before the permutation too, such as those groups."""
    (x,) = reshape.operands
    parts = _parts(reshape.shape, x.shape)
    if parts is None or not all(parts):
        return None
    # Where each part lies before the permutation. Axes of length 1 may lie anywhere.
    places = [[axes[axis] for axis in part if x.shape[axis] != 1] or [axes[part[0]]] for part in parts]
    order = tuple(sorted(range(len(parts)), key=places.__getitem__))
    joined = [place for part in order for place in places[part] if reshape.shape[part] != 1]
    if joined != sorted(joined):
        return None
    return build.reshape(_unpermuted(x, axes), [reshape.shape[part] for part in order]), _inverse(order)


def _parts(coarse: Shape, fine: Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the axes of `fine` that it splits into, if that is how the two differ."""
    parts: list[list[int]] = []
    remaining = list(range(len(fine)))
    for length in coarse:
        parts.append([])
        size: Length = 1
        while remaining and (size != length or (not parts[-1] and fine[remaining[0]] == 1)):
            parts[-1].append(remaining.pop(0))
            size = size * fine[parts[-1][-1]]
        if size != length:
            return None
    if parts and all(fine[axis] == 1 for axis in remaining):
        return [*parts[:-1], parts[-1] + remaining]
    return None if remaining else parts


def _with_axes_split(axes: Axes, counts: Sequence[int]) -> Axes:
    """The permutation `axes`, once each axis of its result has become `counts` of them."""
    sizes = _in_order(counts, axes)
    return tuple(sum(sizes[:axis]) + part for axis, count in zip(axes, counts, strict=True) for part in range(count))


def _unpermuted(node: Node, axes: Axes) -> Node:
    """What gives `node` when it is permuted by `axes`. Repetition stays outermost, where fusion looks for it."""
    inverse = _inverse(axes)
    if node.name == "permute":
        return build.permute(node.operands[0], (node.attributes.axes[axis] for axis in inverse))
    if node.name == "broadcast":
        return views.broadcast(_unpermuted(node.operands[0], axes), shape=_in_order(node.shape, axes))
    return build.permute(node, inverse)


def _inverse(axes: Axes) -> Axes:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _in_order(values: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    """One value for each axis of a permutation's result, in the order of its operand's axes."""
    return tuple(values[axis] for axis in _inverse(axes))
