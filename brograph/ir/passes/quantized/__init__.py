"""Finds arithmetic on values that are dequantised in pieces, as `(codes - zero) * scale`, by its structure.

The packing of a weight is written as work on weights alone, so `fold` does it once.
"""

from brograph.ir.graph import Graph
from brograph.ir.node import Kind, Node
from brograph.ir.passes.quantized.codes import widens_bytes
from brograph.ir.passes.quantized.convolutions import integer_convolution
from brograph.ir.passes.quantized.products import quantized_product
from brograph.ir.passes.quantized.rounding import kept_as_codes


def find_quantized_products(graph: Graph) -> Graph:
    has_weights = any(node.name == "input" and node.attributes.weight for node in graph.nodes)
    if not has_weights or not any(map(widens_bytes, graph.nodes)):
        return graph
    # What elementwise work and views make of the results of integer convolutions.
    convolved: set[Node] = set()

    def rule(node: Node) -> Node:
        if node.name == "matmul":
            return quantized_product(node)
        if node.name == "convolution" and (result := integer_convolution(node)) is not None:
            convolved.add(result)
            return result
        if node.kind is Kind.KERNEL or node.name == "convolution" or convolved.isdisjoint(node.operands):
            return node
        result = kept_as_codes(node)
        convolved.add(result)
        return result

    return graph.rewritten(rule)
