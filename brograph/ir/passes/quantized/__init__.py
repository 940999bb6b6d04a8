"""Finds arithmetic on values that are dequantised in pieces, as `(codes - zero) * scale`, by its structure.

The packing of a weight is written as work on weights alone, so `fold` does it once.
"""

from collections.abc import Mapping

from brograph.ir.dtypes import uint8
from brograph.ir.graph import Graph
from brograph.ir.node import Kind, Node
from brograph.ir.passes.convolutions import CONVOLUTIONS
from brograph.ir.passes.quantized.codes import unsigned_origin, widens_bytes
from brograph.ir.passes.quantized.convolutions import integer_convolution
from brograph.ir.passes.quantized.products import quantized_product
from brograph.ir.passes.quantized.rounding import kept_as_codes
from brograph.ir.passes.quantized.tables import Function, function_of


def find_quantized_products(graph: Graph) -> Graph:
    has_weights = any(node.name == "input" and node.attributes.weight for node in graph.nodes)
    if not has_weights or not any(map(widens_bytes, graph.nodes)):
        return graph
    # Of the original nodes: those that follow an integer convolution, up to the next product.
    convolved: set[Node] = set()
    functions: dict[Node, Function] = {}

    def rule(old: Node, new: Mapping[Node, Node]) -> Node:
        node = old.with_operands(tuple([new[each] for each in old.operands]))
        if node.name == "matmul":
            return quantized_product(node)
        if node.name in CONVOLUTIONS and (result := integer_convolution(node)) is not None:
            convolved.add(old)
            return result
        if node.kind is Kind.KERNEL or convolved.isdisjoint(old.operands):
            return node
        convolved.add(old)
        if (function := function_of(old, functions)) is not None:
            functions[old] = function
            return function.looked_up() or kept_as_codes(node)
        result = kept_as_codes(node)
        unsigned = unsigned_origin(result) or result
        if unsigned.dtype == uint8 and result.ndim:
            functions[old] = Function.identity(unsigned, result.dtype)
        return result

    return graph.rebuilt(rule)
