"""Cuts the keys of an attention with few queries into parts, so that threads can share them."""

import math

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.lengths import ceil_div, estimate
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives.attention import AttentionOperands
from brograph.ir.primitives.elementwise import exp

# The cut depends on shapes alone, so that the bits do not depend on the number of threads.
_LEAST_PART = 1024
_LEAST_PARTS = 4
_ENOUGH_TASKS = 128
_TASK_QUERIES = 64


def split_keys(graph: Graph) -> Graph:
    return graph.rewritten(_in_parts) if any(map(_part_count, graph.nodes)) else graph


def _part_count(node: Node) -> int:
    """0 if it stays whole, as it does with symbolic lengths, which may turn out to be short."""
    if node.name != "attention" or node.attributes.with_masses:
        return 0
    if not isinstance(scores := node.operands[3].size, int) or not scores:
        return 0
    *batch, queries, key_count = map(estimate, node.operands[3].shape)
    count = min(key_count // _LEAST_PART, _ENOUGH_TASKS // (math.prod(batch) * -(-queries // _TASK_QUERIES)))
    return count if count >= _LEAST_PARTS else 0


def _in_parts(node: Node) -> Node:
    """Each part is a batch entry that has all the keys, and sees only its own."""
    if not (count := _part_count(node)):
        return node
    rules, columns = node.attributes, node.shape[-1]
    table = node.operands[-1:] if rules.paged else ()
    given = AttentionOperands(*node.operands[: len(node.operands) - len(table)])
    key_count = given.bias.shape[-1]
    parts = [build.broadcast(each, (count, *each.shape)) for each in (*given[:6], *table)]
    starts = build.positions(parts[4].shape, 0) * (length := ceil_div(key_count, count))
    parts[4:6] = elementwise("maximum", parts[4], starts), elementwise("minimum", parts[5], starts + length)
    each = node.primitive.make(
        (*parts[:6], given.scale, given.cap, *parts[6:]),
        rules._replace(drops_nan=False, blind_is_nan=False, with_masses=True),
    )
    means = build.narrow(each, -1, 0, columns)
    peaks, masses = (build.narrow(each, -1, columns + offset, 1) for offset in (0, 1))

    peak = build.reduce(peaks, "maximum", [0])
    is_blind = elementwise("equal", peak, -math.inf)
    weights = masses * exp(peaks - build.where(is_blind, 0, peak))
    mass = build.reduce(weights, "add", [0])
    if given.sinks is not None:
        mass = mass + exp(build.reshape(given.sinks, peak.shape) - build.where(is_blind, math.inf, peak))
    result = build.where(is_blind, 0, build.reduce(weights * means, "add", [0]) / mass)
    if rules.drops_nan:
        result = build.where(elementwise("not_equal", mass, mass), 0, result)
    elif rules.blind_is_nan:
        result = build.where(is_blind, math.nan, result)
    return build.reshape(result, node.shape)
