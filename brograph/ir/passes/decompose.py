"""Replaces composites by the primitives that they stand for."""

from brograph.ir.graph import Graph
from brograph.ir.node import Kind, Node


def decompose(graph: Graph) -> Graph:
    # A decomposition may itself use composites.
    while any(node.kind is Kind.COMPOSITE for node in graph.nodes):
        graph = graph.rewritten(_decomposed)
    return graph


def _decomposed(node: Node) -> Node:
    rule = node.primitive.decompose
    return node if rule is None else rule(node.attributes, *node.operands)
