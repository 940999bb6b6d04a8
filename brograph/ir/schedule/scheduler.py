"""Takes a graph through the passes, fusion, ordering and memory planning."""

from collections import deque
from dataclasses import dataclass, replace

from brograph.ir.bodies import with_inputs
from brograph.ir.graph import Graph
from brograph.ir.lengths import typically
from brograph.ir.node import Node
from brograph.ir.passes.fold import Folded
from brograph.ir.passes.pipeline import after_each_pass
from brograph.ir.schedule.fuse import Fusion, fuse
from brograph.ir.schedule.memory import Arena, plan_memory
from brograph.ir.schedule.order import Order, put_in_order


@dataclass
class Schedule:
    """All that the passes decide."""

    folded: list[Folded]
    fusion: Fusion
    order: Order
    arena: Arena
    # That of each loop's body.
    bodies: dict[Node, "Schedule"]


def schedule(graph: Graph) -> Schedule:
    # A copy, since a program keeps its graph, and with it whatever the passes have cached there.
    ((_, graph, folded),) = deque(after_each_pass(replace(graph)), maxlen=1)
    with typically(graph.typical):
        fusion = fuse(graph)
        order = put_in_order(fusion)
        bodies = {node: schedule(_body_graph(node)) for node in graph.nodes if node.name == "loop"}
        return Schedule(folded, fusion, order, plan_memory(order), bodies)


def _body_graph(loop: Node) -> Graph:
    """In a body the carries are states, which are updated in place, and the weights that it captures stay weights."""
    body = loop.attributes.body.graph
    inputs = [
        node.primitive.make((), node.attributes._replace(weight=operand.name == "input" and operand.attributes.weight))
        for node, operand in zip(body.inputs, loop.operands, strict=True)
    ]
    return replace(with_inputs(body, inputs), updates={position: position for position in range(len(body.outputs))})
