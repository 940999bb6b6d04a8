"""Under `matmul_precision="high"`, does products in 16-bit integers where the target is faster that way."""

from collections.abc import Mapping

from brograph.ir import dtypes
from brograph.ir.graph import Graph
from brograph.ir.lengths import estimate
from brograph.ir.matrices import left_matrices
from brograph.ir.node import Node
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.shorts import PART, short_product

# Rounding a row of the left side is repaid over so many columns, and a column of the right over so many rows.
_LEAST_COLUMNS = 48
_LEAST_ROWS = 48
# Each sum has to be scaled, and each row's norm found.
_LEAST_DEPTH = 32
# Attention rounds each of its scores twice, on the way out of one product and into the next.
_LEAST_HEAD = 64
_LEAST_TOKENS = 256
# The left side of a convolution is collected in runs.
_LEAST_RUN = 16


def use_shorts(graph: Graph) -> Graph:
    if not graph.short_widths:
        return graph
    fixed = fixed_nodes(graph)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        result = node.with_operands(tuple([new[operand] for operand in node.operands]))
        if node.dtype != dtypes.float32 or node in fixed:
            return result
        if node.name == "matmul" and _product_gains(result, node.operands[1] in fixed):
            columns = estimate(node.shape[-1])
            # The first is the fastest, and a later one is taken if it saves a good part of the work.
            costs = {each: -(-columns // each) * each * 1.08**n for n, each in enumerate(graph.short_widths)}
            return short_product(result.operands[0], result.operands[1], min(costs, key=costs.__getitem__))
        if node.name == "attention" and _attention_gains(*node.operands[:4]):
            return node.primitive.make(result.operands, node.attributes._replace(in_shorts=True))
        return result

    return graph.rebuilt(rule)


def _product_gains(node: Node, has_weight: bool) -> bool:
    left = node.operands[0]
    rows, depth, columns = map(estimate, (*left.shape[-2:], node.shape[-1]))
    if depth < _LEAST_DEPTH or columns < _LEAST_COLUMNS or (rows < _LEAST_ROWS and not has_weight):
        return False
    _, layout = left_matrices(left, ())
    has_runs = layout.columns.strides[-1] == 1 and estimate(layout.columns.shape[-1]) >= _LEAST_RUN
    return has_runs or (layout.is_even and layout.rows.strides == (1,))


def _attention_gains(queries: Node, keys: Node, values: Node, bias: Node) -> bool:
    depths = keys.shape[-1], values.shape[-1]
    is_deep = all(isinstance(each, int) and _LEAST_HEAD <= each <= PART for each in depths)
    return is_deep and min(estimate(queries.shape[-2]), estimate(bias.shape[-1])) >= _LEAST_TOKENS
