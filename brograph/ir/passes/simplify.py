"""Rewrites that keep every bit of the result: NaN, infinities, signed zeros and explicit casts all survive."""

import math
from dataclasses import replace

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.indexing import Strided, without_reshapes
from brograph.ir.lengths import product
from brograph.ir.node import Kind, Node, elementwise, full, stretch
from brograph.ir.passes.ranges import always_holds
from brograph.ir.primitives import reductions, views

# The operand that leaves the other as it is. For floats there is nothing to gain: theirs are kernel arguments.
_INTEGER_IDENTITY = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}


def simplify(graph: Graph) -> Graph:
    checks: list[Node] = []

    def rule(node: Node) -> Node:
        if node.name != "check" or 0 in node.shape:
            return _simplified(node)
        if always_holds(node.operands[1]):
            return node.operands[0]
        checks.append(node)
        return node

    simplified = graph.rewritten(rule)
    # A bad index is refused even where it would have picked nothing.
    alive = set(simplified.nodes)
    lost = [check for check in checks if check not in alive]
    return replace(simplified, kept=(*simplified.kept, *lost)) if lost else simplified


def _simplified(node: Node) -> Node:
    if node.kind in (Kind.LEAF, Kind.EAGER):
        return node
    if 0 in node.shape:
        return full(0, node.shape, node.dtype)
    if node.kind is Kind.VIEW:
        return _view(node)
    if node.kind is Kind.ELEMENTWISE:
        return _elementwise(node)
    if node.kind is Kind.REDUCTION:
        return _reduction(node)
    if node.kind is Kind.UPDATE and 0 in node.operands[-1].shape:
        return node.operands[0]
    if node.name == "matmul":
        return _widening_as_it_reads(node, 1)
    return _with_shared_heads(_widening_as_it_reads(node, 1, 2)) if node.name == "attention" else node


def _widening_as_it_reads(kernel: Node, *positions: int) -> Node:
    """Leaves operands that are 16-bit floats as they are, so that a weight or a cache is not converted whole."""
    operands = list(kernel.operands)
    for position in positions:
        x, between = operands[position], []
        while x.name in ("reshape", "permute", "broadcast", "slice"):
            between.append(x)
            x = x.operands[0]
        if x.name == "convert" and x.operands[0].dtype in dtypes.HALVES and x.dtype == dtypes.float32:
            x = x.operands[0]
            for view in reversed(between):
                x = view.primitive.make((x,), view.attributes)
            operands[position] = x
    return kernel.with_operands(tuple(operands))


def _view(node: Node) -> Node:
    if node.name == "gather":
        return node
    if node.name == "concat":
        return _joined([piece for piece in node.operands if 0 not in piece.shape], node)
    (x,) = node.operands
    if x.name == "full":
        return x.primitive.make((), x.attributes._replace(shape=node.shape))
    if node.name == "stretch":
        return build.broadcast(x, node.shape) if x.shape[node.attributes.axis] in (1, node.attributes.length) else node
    if node.name == "windows":
        axis, size, stride, _ = node.attributes
        return _reshaped(build.narrow(x, axis, 0, node.shape[axis], stride), node) if size == 1 else node
    if node.name == "permute":
        axes = node.attributes.axes
        # Exporters regroup the leading axes between two transpositions, which would take a copy.
        if _transposes(node) and x.name == "reshape":
            (turned,) = x.operands
            if _transposes(turned) and turned.shape[-2:] == x.shape[-2:]:
                return _reshaped(turned.operands[0], node)
        if x.name == "permute":
            x, axes = x.operands[0], tuple(x.attributes.axes[axis] for axis in axes)
        moved = [axis for axis in axes if x.shape[axis] != 1]
        return _reshaped(x, node) if moved == sorted(moved) else views.permute(x, axes=axes)
    if node.name == "reshape":
        return _reshaped(x, node)
    if node.name == "broadcast":
        return stretch(x.operands[0] if x.name == "broadcast" else x, node.shape)
    return x if node.attributes == ((0,) * x.ndim, (1,) * x.ndim, x.shape) else _as_columns(node)


def _joined(pieces: list[Node], like: Node) -> Node:
    """Heads that are merged and then joined are joined first, so that no position has to be divided into the two."""
    axis = like.attributes.axis
    parts = [piece.operands[0] for piece in pieces if piece.name == "reshape" and piece.operands[0].name == "permute"]
    splits_last = len(parts) == len(pieces) and all(part.shape[:-2] == like.shape[:-1] for part in parts)
    if axis == like.ndim - 1 and splits_last and len({part.shape[axis + 1 :] for part in parts}) == 1:
        return build.reshape(build.concat(parts, axis), like.shape)
    return build.concat(pieces, axis)


def _as_columns(node: Node) -> Node:
    """Writes `x.reshape(n, -1, 2)[..., 0]` and its like as `x[:, ::2]`, the form in which a gate is recognised."""
    (split,), window = node.operands, node.attributes
    if split.name != "reshape" or not split.operands[0].shape:
        return node
    (x,) = split.operands
    first = next((axis for axis in range(split.ndim - 1) if product(split.shape[axis:]) == x.shape[-1]), None)
    if first is None or window.shape[:first] != split.shape[:first] or window.steps[:first] != (1,) * first:
        return node
    columns = Strided.contiguous(split.shape[first:]).windowed(views.Window(*(field[first:] for field in window)))
    runs = columns.runs()
    if len(runs) != 1 or not isinstance(runs[0][1], int):
        return node
    return build.reshape(build.narrow(x, x.ndim - 1, columns.offset, runs[0][0], runs[0][1]), node.shape)


def _transposes(node: Node) -> bool:
    return node.name == "permute" and node.attributes.axes == (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)


def _with_shared_heads(attention: Node) -> Node:
    """Gives an axis of its own to the query heads that share a key and value head, so that those need no copies."""
    if attention.attributes.paged:
        return attention
    keys, values = attention.operands[1:3]
    groups = set()
    for stored in (keys, values):
        split = stored.operands[0] if stored.name == "reshape" else stored
        if split is stored or split.name != "broadcast" or split.shape[-2:] != stored.shape[-2:]:
            return attention
        groups.add(split.shape[:-2])
    if len(groups) > 1:
        return attention
    leading, rank = groups.pop(), keys.ndim - 2
    operands = tuple(
        _view(views.reshape(each, shape=leading + each.shape[rank:])) if each.shape else each
        for each in attention.operands
    )
    return _reshaped(attention.primitive.make(operands, attention.attributes), attention)


def _reshaped(x: Node, like: Node) -> Node:
    return build.reshape(x.operands[0] if x.name == "reshape" else x, like.shape)


def _elementwise(node: Node) -> Node:
    first, last = node.operands[0], node.operands[-1]
    if node.name in ("convert", "bitcast") and first.dtype == node.dtype:
        return first
    widened = without_reshapes(first)
    if node.name == widened.name == "convert" and (node.dtype, widened.dtype) == (dtypes.int32, dtypes.float64):
        # Every `int32` is a `float64`, which is how ops write an exact product of integers.
        (source,) = widened.operands
        if source.dtype == node.dtype:
            return _reshaped(source, node)
    if node.name == first.name and node.name in ("negative", "bitwise_not"):
        return first.operands[0]
    is_integer_with_scalar = node.dtype in dtypes.INTEGERS and last.name == "full"
    if is_integer_with_scalar and last.attributes.value == _INTEGER_IDENTITY.get(node.name):
        return first
    return node if node.name == "copy" else _before_broadcasting(node)


def _before_broadcasting(node: Node) -> Node:
    """Does work whose operands are all repeated once, and repeats its result."""
    if any(operand.name not in ("broadcast", "full") for operand in node.operands):
        return node
    sources = [operand.operands[0] for operand in node.operands if operand.name == "broadcast"]
    shape = tuple(
        length if any(source.shape[axis] != 1 for source in sources) else 1 for axis, length in enumerate(node.shape)
    )
    if shape == node.shape:
        return node
    operands = tuple(
        stretch(operand.operands[0], shape)
        if operand.name == "broadcast"
        else operand.primitive.make((), operand.attributes._replace(shape=shape))
        for operand in node.operands
    )
    return stretch(node.primitive.make(operands, node.attributes), node.shape)


def _reduction(node: Node) -> Node:
    (x,) = node.operands
    if 0 in x.shape:
        return full(reductions.identity(node.attributes.combine, node.dtype), node.shape, node.dtype)
    if x.shape == node.shape:
        return x
    if node.attributes.combine == "minimum" and x.name == "equal" and _is_lowest(x.operands[1]):
        # Whether all are -inf, which ONNX's softmax asks, follows from the maximum that it takes anyway.
        return elementwise("equal", build.reduce(x.operands[0], "maximum", node.attributes.axes), -math.inf)
    return node


def _is_lowest(node: Node) -> bool:
    return node.name == "full" and node.attributes.value == -math.inf
