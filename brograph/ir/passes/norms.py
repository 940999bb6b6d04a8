"""Moves the factor of an RMS norm behind the products that round its result to 8 bits.

Rounding gives a row the same codes whatever its scale. So it need not wait for the row's sum of squares, the two run
side by side, and the normalised row is never stored. The results of a product may change in their last bits anyway.
"""

from collections.abc import Mapping

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.node import Node
from brograph.ir.primitives.composites import deviation_and_scale


def defer_norms(graph: Graph) -> Graph:
    if not any(node.name == "rounded_matmul" for node in graph.nodes):
        return graph
    results = set(graph.results)
    # The nodes whose rows may be left unscaled, since all their uses end in such products.
    only_rounded: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in results and all(
            user.name == "rounded_matmul" or (user in only_rounded and _keeps_factors(user, node))
            for user in graph.users[node]
        ):
            only_rounded.add(node)
    # For those that are left so, the factor of each row.
    factors: dict[Node, Node] = {}

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        operands = tuple(new[operand] for operand in node.operands)
        if node in only_rounded and _is_rms_of_rows(node):
            unscaled, factors[node] = deviation_and_scale(node.attributes, *operands)
            return unscaled
        rebuilt = node.with_operands(operands)
        if not node.operands or (factor := factors.get(node.operands[0])) is None:
            return rebuilt
        factor = build.reshape(factor, (*node.shape[:-1], 1))
        if node.name == "rounded_matmul":
            # Fusion tries the later operand first, which makes this the product's epilogue.
            return factor * rebuilt
        factors[node] = factor
        return rebuilt

    return graph.rebuilt(rule)


def _is_rms_of_rows(node: Node) -> bool:
    return node.name == "standardize" and node.attributes == ((node.ndim - 1,), False)


def _keeps_factors(user: Node, node: Node) -> bool:
    """Whether scaling a row of `node` scales that of `user` as much."""
    if user.name == "reshape":
        return user.shape[-1:] == node.shape[-1:]
    return user.name == "multiply" and user.operands[1] is not node
