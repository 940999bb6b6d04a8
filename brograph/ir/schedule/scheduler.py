"""Takes a graph through the passes, fusion, ordering and memory planning."""

import itertools
from collections import deque
from dataclasses import dataclass, field, replace

from brograph.ir.bodies import mentioned, resized_positions, with_inputs
from brograph.ir.graph import Graph, defined_by, in_order
from brograph.ir.lengths import typically
from brograph.ir.node import Node
from brograph.ir.passes.fold import Folded
from brograph.ir.passes.pipeline import after_each_pass
from brograph.ir.schedule.fuse import Fusion, fuse
from brograph.ir.schedule.memory import Arena, plan_memory
from brograph.ir.schedule.order import Order, put_in_order
from brograph.ir.schedule.recompute import recompute_across_peak


@dataclass
class Schedule:
    """All that the passes decide."""

    folded: list[Folded]
    fusion: Fusion
    order: Order
    arena: Arena
    # That of each loop's body.
    bodies: dict[Node, "Schedule"]
    # For a body, what the planner has found worth doing once before the first step.
    preparations: list["Schedule"] = field(default_factory=list)


def schedule(graph: Graph, is_body: bool = False) -> Schedule:
    # A copy, since a program keeps its graph, and with it whatever the passes have cached there.
    ((_, graph, folded),) = deque(after_each_pass(replace(graph)), maxlen=1)
    with typically(graph.typical):
        fusion = fuse(graph)
        order = put_in_order(fusion)
        recompute_across_peak(order)
        # The flag of a branch, or of a scan of one step, is a constant.
        if is_body and not _is_constant(graph.outputs[-1]):
            lasting = frozenset(graph.inputs[len(graph.outputs) :])
            for group in itertools.chain(*order.steps):
                group.lasting = lasting
        loops = {node: _body_graph(node, graph) for node in graph.nodes if node.name == "loop"}
        bodies = {node: schedule(body, is_body=True) for node, body in loops.items()}
        return Schedule(folded, fusion, order, plan_memory(order, _held(order, is_body)), bodies)


def _is_constant(node: Node) -> bool:
    return all(each.name != "input" for each in in_order([node]))


def _held(order: Order, is_body: bool) -> list[Node]:
    """The owners of the outputs that get no memory from outside: a body's resized carries, or those of unknown size."""
    graph = order.graph
    if not is_body and not graph.definers:
        return []
    found, resized = {name for node in graph.nodes for name in defined_by(node)}, order.resized()
    return [
        owner
        for position, (node, owner) in enumerate(zip(graph.outputs, map(order.owner, order.outputs), strict=True))
        if position not in graph.updates
        if is_body or owner in resized or not found.isdisjoint(mentioned((node.shape, owner.shape)))
    ]


def _body_graph(loop: Node, around: Graph) -> Graph:
    """In a body the carries are states, which are updated in place, and the weights that it captures stay weights."""
    body = loop.attributes.body.graph
    inputs = [
        node.primitive.make((), node.attributes._replace(weight=operand.name == "input" and operand.attributes.weight))
        for node, operand in zip(body.inputs, loop.operands, strict=True)
    ]
    in_place = sorted(set(range(len(body.outputs))).difference(resized_positions(loop)))
    updates = {position: position for position in in_place}
    return replace(with_inputs(body, inputs), updates=updates, short_widths=around.short_widths)
