"""Takes out of each loop the values that nothing needs, such as those that a scan keeps for its gradient."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from brograph.ir.bodies import Body, resized_positions, types_of
from brograph.ir.graph import Graph, in_order
from brograph.ir.node import Node


def drop_dead_carries(graph: Graph) -> Graph:
    if not any(node.name == "loop" for node in graph.nodes):
        return graph
    needed = set(graph.results)
    read: defaultdict[Node, set[int]] = defaultdict(set)
    # For each loop, the positions of the operands that stay.
    live: dict[Node, list[int]] = {}
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        if node.name == "result":
            read[node.operands[0]].add(node.attributes.position)
        if node.name == "loop":
            live[node] = _live_positions(node.attributes.body.graph, read[node] | set(resized_positions(node)))
        needed.update(node.operands[position] for position in live.get(node, range(len(node.operands))))

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        if node not in needed:
            return node
        if node in live and len(live[node]) < len(node.operands):
            return _narrowed(node, live[node], new)
        operands = tuple([new[operand] for operand in node.operands])
        if node.name == "result" and node.operands[0] in live and operands != node.operands:
            return node.primitive(*operands, position=live[node.operands[0]].index(node.attributes.position))
        return node.with_operands(operands)

    return graph.rebuilt(rule)


def _live_positions(body: Graph, read: Collection[int]) -> list[int]:
    count = len(body.outputs)
    live = {*read, count - 1}
    while True:
        reached = set(in_order([*body.kept, *(body.outputs[position] for position in live if position < count)]))
        more = {position for position, node in enumerate(body.inputs) if node in reached} - live
        if not more:
            return sorted(live)
        live |= more


def _narrowed(loop: Node, positions: list[int], new: Mapping[Node, Node]) -> Node:
    body = loop.attributes.body.graph
    outputs = tuple(body.outputs[position] for position in positions if position < len(body.outputs))
    narrow = Body(replace(body, inputs=tuple(body.inputs[position] for position in positions), outputs=outputs))
    operands = (new[loop.operands[position]] for position in positions)
    results = types_of(narrow.graph.inputs[: len(outputs)])
    return loop.primitive(*operands, body=narrow, results=results, defines=loop.attributes.defines)
