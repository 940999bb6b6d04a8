"""Computes equal subexpressions once. Dead code needs no pass: a graph is only what its outputs depend on."""

from collections.abc import Hashable

from brograph.ir.graph import Graph
from brograph.ir.node import Kind, Node


def merge_common(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def first_of_its_kind(node: Node) -> Node:
        # A user's function may count its calls or draw random numbers.
        if node.kind is Kind.LEAF or node.name == "custom":
            return node
        # Of two checks that differ only in their words, the second could never fail.
        attributes = () if node.name == "check" else node.attributes
        return seen.setdefault((node.primitive, attributes, node.operands), node)

    return graph.rewritten(first_of_its_kind)
