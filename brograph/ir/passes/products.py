"""Brings matrix products into the forms that their kernel is good at."""

from collections.abc import Mapping

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, at_most, estimate, even_chunk, total
from brograph.ir.matrices import left_matrices
from brograph.ir.node import Kind, Node, stretch
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.elementwise import copy

# How much elementwise work may lie between a product and the slices of it. This bounds the recursion below.
_MAX_DEPTH = 8
# A transposed left side is copied over its whole depth, which beyond about this much no longer stays in the cache.
_PART = 1024
# A product with no more results than this has too few tiles for many threads.
_FEW_RESULTS = 2**16
_LEAST_PARTS = 8


def shape_products(graph: Graph) -> Graph:
    """Makes slices of a product's columns into products of their own, and a product with one column into a sum.

    A gate such as `swiglu(linear(x, w))` then reads both halves at the same position, which lets it fuse.
    """
    if not any(node.name == "matmul" for node in graph.nodes):
        return graph
    outputs, fixed = set(graph.results), fixed_nodes(graph)

    def leads_to_product(node: Node, depth: int) -> bool:
        if node.name == "matmul":
            return True
        keeps_columns = node.name == "reshape" and node.operands[0].shape[-1:] == node.shape[-1:]
        if depth == 0 or not (keeps_columns or node.kind is Kind.ELEMENTWISE):
            return False
        return any(is_private(operand) and leads_to_product(operand, depth - 1) for operand in node.operands)

    def is_private(node: Node) -> bool:
        return len(graph.users[node]) == 1 and node not in outputs

    def is_divided(node: Node) -> bool:
        users = graph.users[node]
        return (
            bool(users)
            and all(map(_takes_columns, users))
            and node not in outputs
            and at_most(total(user.shape[-1] for user in users), node.shape[-1])
            and leads_to_product(node, _MAX_DEPTH)
        )

    divided = set(filter(is_divided, graph.nodes))

    def columns(node: Node, cut: tuple[Length, Length, int], new: Mapping[Node, Node], depth: int) -> Node:
        if node.name == "matmul":
            left, right = (new[operand] for operand in node.operands)
            return _summed_if_one_column(node.primitive(left, build.narrow(right, right.ndim - 1, *cut)))
        operands = tuple(
            columns(operand, cut, new, depth - 1)
            if is_private(operand) and leads_to_product(operand, depth - 1)
            else build.narrow(new[operand], operand.ndim - 1, *cut)
            for operand in node.operands
        )
        if node.name == "reshape":
            return build.reshape(operands[0], (*node.shape[:-1], cut[1]))
        return node.primitive.make(operands, node.attributes, node.source)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        if node.name == "slice" and node.operands[0] in divided:
            window = node.attributes
            return columns(node.operands[0], (window.starts[-1], window.shape[-1], window.steps[-1]), new, _MAX_DEPTH)
        is_fixed = node.name == "matmul" and node.operands[1] in fixed
        node = node.with_operands(tuple(new[operand] for operand in node.operands))
        if node.name != "matmul":
            return node
        if node.shape[-1] == 1:
            return _summed_if_one_column(node)
        node = node if is_fixed else _copied_by_columns(node)
        parted = _in_parts(node)
        return parted if is_fixed or parted is not node else _few_results_in_parts(node)

    return graph.rebuilt(rule)


def _copied_by_columns(node: Node) -> Node:
    """A right side that needs a copy, as filters in PyTorch's order do, keeps its columns outermost if they are so.

    The copy, and the packing after it, then go through memory once and in order.
    """
    left, right = node.operands
    turned = without_reshapes(right)
    if right.ndim != 2 or turned.name != "permute" or turned.shape[-1] != right.shape[-1]:
        return node
    (x,), (*depth, columns) = turned.operands, turned.attributes.axes
    long = [axis for axis in depth if x.shape[axis] != 1]
    if columns != 0 or long == sorted(long):
        return node
    by_columns = copy(build.permute(x, (0, *depth)))
    return node.with_operands((left, build.transpose(build.reshape(by_columns, right.shape[::-1]))))


def _takes_columns(node: Node) -> bool:
    if node.name != "slice" or not node.shape:
        return False
    window = node.attributes
    return window == build.axis_window(
        node.operands[0], node.ndim - 1, window.starts[-1], window.shape[-1], window.steps[-1]
    )


def _in_parts(node: Node) -> Node:
    """A deep product with a small result, such as a weight's gradient, as a sum over parts of its depth."""
    left, right = node.operands
    depth = left.shape[-1]
    if node.ndim != 2 or left.name != "permute" or right.name == "permute" or not isinstance(depth, int):
        return node
    if depth < 2 * _PART:
        return node
    rows = without_reshapes(left.operands[0])
    base, _ = left_matrices(left, ())
    for part in sorted(range(_PART // 3, min(2 * _PART, depth // 2) + 1), key=lambda each: abs(each - _PART)):
        if depth % part or 2 * estimate(node.size) > part * estimate(total(node.shape)):
            continue
        parts = build.transpose(build.reshape(rows, (depth // part, part, node.shape[0])))
        # The windows of a convolution must stay a view.
        if without_reshapes(left_matrices(parts, ())[0]) is without_reshapes(base):
            products = node.primitive(parts, build.reshape(right, (depth // part, part, node.shape[1])))
            return build.reshape(build.reduce(products, "add", [0]), node.shape)
    return node


def _few_results_in_parts(node: Node) -> Node:
    """The same for any layout and depth, where only parts of the depth can give many threads work."""
    left, right = node.operands
    *batch, rows, depth = left.shape
    if not (isinstance(depth, int) and depth >= _LEAST_PARTS * _PART and at_most(node.size, _FEW_RESULTS)):
        return node
    if not left_matrices(left, ())[1].is_even:
        return node
    part = even_chunk(depth, 2 * _PART)
    count, rest = divmod(depth, part)
    lefts = build.reshape(build.narrow(left, -1, 0, depth - rest), (*batch, rows, count, part))
    rights = build.reshape(build.narrow(right, -2, 0, depth - rest), (*batch, count, part, node.shape[-1]))
    products = node.primitive(build.move_axis(lefts, -2, -3), rights)
    result = build.reshape(build.reduce(products, "add", [-3]), node.shape)
    if rest == 0:
        return result
    last = build.narrow(left, -1, count * part, rest), build.narrow(right, -2, count * part, rest)
    return result + node.primitive(*last)


def _summed_if_one_column(node: Node) -> Node:
    """A register tile would waste all its lanes but one."""
    left, right = node.operands
    if node.shape[-1] != 1:
        return node
    row = build.reshape(build.convert(right, left.dtype), (*right.shape[:-2], 1, right.shape[-2]))
    terms = left * stretch(row, left.shape)
    # Fusion takes a reduction to have a loop of its own, and `simplify` has run already.
    return terms if left.shape[-1] == 1 else build.reduce(terms, "add", [-1])
