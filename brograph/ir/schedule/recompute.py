"""Computes a cheap value a second time, where keeping it would add to the peak of memory.

That is the case of an activation or a norm's result in training: the backward pass reads both it and what it came from.
"""

import bisect
import itertools
from collections import defaultdict

from brograph.ir.graph import in_order
from brograph.ir.indexing import STRIDED_VIEWS
from brograph.ir.lengths import estimate
from brograph.ir.node import Kind, Node
from brograph.ir.primitives.elementwise import copy
from brograph.ir.schedule.groups import ELSEWHERE, SAME, Group
from brograph.ir.schedule.order import Order

# Below these, the memory is not worth a launch.
_LEAST_PEAK_BYTES = 2**25
_LEAST_BYTES = 2**18
_MAX_COST = 48
# An operand this many times smaller than the value, such as a row's mean, may be kept for it.
_SMALLER = 16


def recompute_across_peak(order: Order) -> None:
    """Adds the steps that store such values again, each just before its first reader after the peak."""
    touches: dict[Node, list[int]] = defaultdict(list)
    for number, groups in enumerate(order.steps):
        for node in (node for group in groups for node in (*group.reads, *group.writes)):
            touches[node].append(number)
    peak = _peak(touches, len(order.steps))
    if peak is None:
        return
    graph = order.graph
    overwritten = {*order.owners, *order.owners.values(), *(graph.inputs[each] for each in graph.updates.values())}
    pinned, dropped = {*overwritten, *order.outputs}, set()
    # The groups that go before each step, and the nodes that have another buffer from then on.
    added: dict[int, list[Group]] = defaultdict(list)
    moved: dict[int, dict[Node, Node]] = defaultdict(dict)

    def is_at_hand(source: Node, value: Node, step: int) -> bool:
        is_kept = source in touches and touches[source][-1] >= (step if _may_change(source) else peak + 1)
        is_small = source in touches and _SMALLER * _bytes(source) <= _bytes(value)
        return (is_kept or is_small) and source not in overwritten and source not in dropped and source is not value

    for group in itertools.chain(*order.steps[:peak]):
        for value in group.writes:
            if value in pinned or _bytes(value) < _LEAST_BYTES or peak in touches[value] or touches[value][-1] < peak:
                continue
            step = touches[value][bisect.bisect(touches[value], peak)]
            at_hand = [each for each in (*group.reads, *group.writes) if is_at_hand(each, value, step)]
            if (again := _group_for(value, group, at_hand)) is None:
                continue
            added[step].append(again)
            moved[step][value] = _copy_of(value)
            pinned.update(again.reads)
            dropped.add(value)
            for source in filter(_may_change, again.reads):
                if (last := touches[source][-1]) < step and source not in moved[last + 1]:
                    moved[last + 1][source] = kept = _copy_of(source)
                    added[last].append(Group("map", [kept], [], {source: {SAME}}, kept.size, writes=[kept]))
    steps, order.steps = order.steps, []
    for number, groups in enumerate(steps):
        order.recomputed |= {node: (len(order.steps), owner) for node, owner in moved[number].items()}
        order.steps += [*([each] for each in added[number]), groups]


def _may_change(node: Node) -> bool:
    """While a run pauses, its caller may write to any input that the rest was not going to read. So that is copied."""
    return node.name == "input" and not node.attributes.weight


def _copy_of(node: Node) -> Node:
    return copy.make((node,), copy.attributes(), node.source)


def _bytes(node: Node) -> int:
    return estimate(node.size) * node.dtype.itemsize


def _peak(touches: dict[Node, list[int]], count: int) -> int | None:
    """The step at which the most memory is alive, if that is much."""
    changes = [0] * (count + 1)
    for node, numbers in touches.items():
        if node.name != "input":
            changes[numbers[0]] += _bytes(node)
            changes[numbers[-1] + 1] -= _bytes(node)
    alive = list(itertools.accumulate(changes))
    return alive.index(max(alive)) if max(alive) >= _LEAST_PEAK_BYTES else None


def _group_for(value: Node, first: Group, at_hand: list[Node]) -> Group | None:
    """A map that gives the bits that `first` gave, from stored values that are at hand, if that is cheap."""
    if value.kind is not Kind.ELEMENTWISE:
        return None
    nodes = in_order([value], [*at_hand, *first.reads])
    reads = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in nodes)
    if any(each not in at_hand for each in reads) or sum(node.primitive.cost for node in nodes) > _MAX_COST:
        return None
    if not all(map(_can_be_repeated, nodes)):
        return None
    relations = {each: {ELSEWHERE} for each in reads}
    flushes = first.flushes_subnormals
    return Group("map", [value], nodes[:-1], relations, value.size, writes=[value], repeats_product=flushes)


def _can_be_repeated(node: Node) -> bool:
    is_plain = node.kind in (Kind.ELEMENTWISE, Kind.GENERATED) or node.name in (*STRIDED_VIEWS, "reshape")
    return is_plain and node.name not in ("check", "empty")
