"""Shares the slots of one arena between the values whose lives do not overlap."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass, field

from brograph.ir.bodies import is_sized_apart
from brograph.ir.lengths import Length, estimate
from brograph.ir.node import Node
from brograph.ir.schedule.groups import SAME
from brograph.ir.schedule.order import Order

# Only the slots that were freed last are looked at: that keeps the pass linear, and they are still in the cache.
_CANDIDATES = 32
# Values of at least this fixed size lie side by side in one slot, since slots of their own would be half empty.
_LARGE_BYTES = 2**18
_PAGE_BYTES = 4096


@dataclass
class Arena:
    # For each slot, the sizes in bytes of what it holds. They may be symbolic, so offsets wait for the call.
    slots: list[dict[Length, None]]
    slot_of: dict[Node, int]
    # For each step, the slots that it is the first to use.
    opened: list[list[int]]
    # The slots of the values whose memory is handed on, which hold nothing else.
    handed_on: set[int]
    # Where a large value starts in its slot.
    offset_of: dict[Node, int] = field(default_factory=dict)


def plan_memory(order: Order, held: Collection[Node] = ()) -> Arena:
    """`held` are the owners of the outputs that nobody can make room for beforehand, and that stay in the arena."""
    outside = {*order.graph.inputs, *map(order.owner, order.outputs)}.difference(held)
    alone = {*held, *order.resized()}
    touched = [[each for each in _owners(order, number) if each not in outside] for number in range(len(order.steps))]
    last_step = {node: number for number, nodes in enumerate(touched) for node in nodes}
    arena = Arena([], {}, [[] for _ in touched], set())
    _place_large_values(arena, order, touched, last_step, alone)
    typical = [0] * len(arena.slots)
    free: list[int] = []
    # A slot's room is settled before its first use, so later sizings can give an earlier slot only what is fixed.
    first_unsettled = 0
    for number, nodes in enumerate(touched):
        for node in nodes:
            if node in arena.slot_of:
                continue
            size = node.size * node.dtype.itemsize
            usable = [
                slot
                for slot in free[-_CANDIDATES:]
                if slot >= first_unsettled or all(isinstance(each, int) for each in (size, *arena.slots[slot]))
            ]
            slot = None if node in alone else _best_fit(estimate(size), usable, typical)
            if slot is None:
                slot = len(arena.slots)
                arena.slots.append({})
                arena.opened[number].append(slot)
                typical.append(0)
            else:
                free.remove(slot)
            arena.slots[slot][size] = None
            arena.slot_of[node] = slot
            typical[slot] = max(typical[slot], estimate(size))
        ended = (node for node in nodes if last_step[node] == number and node not in alone)
        free.extend(arena.slot_of[node] for node in ended if node not in arena.offset_of)
        if is_sized_apart(order.steps[number][0].roots[0]):
            first_unsettled = len(arena.slots)
    arena.handed_on.update(arena.slot_of[node] for node in alone if node in arena.slot_of)
    return arena


def _owners(order: Order, number: int) -> dict[Node, None]:
    """Those of all that a step reads and writes."""
    return {order.owner(node, number): None for group in order.steps[number] for node in (*group.reads, *group.writes)}


def _overwritable(order: Order, number: int, result: Node) -> list[Node]:
    """The owners of the operands of which a step reads each element only where it writes that of `result`."""
    group = order.steps[number][0]
    if len(order.steps[number]) > 1:
        return []
    if group.kind not in ("map", "rows") or result not in group.writes or result.size != group.size:
        return []
    owners = [order.owner(node, number) for node in group.reads]
    return [
        owner
        for owner, (node, relations) in zip(owners, group.reads.items(), strict=True)
        if relations == {SAME} and (node.size, node.dtype) == (result.size, result.dtype) and owners.count(owner) == 1
    ]


def _place_large_values(
    arena: Arena, order: Order, touched: list[list[Node]], last_step: dict[Node, int], alone: set[Node]
) -> None:
    """Each replaces an operand that ends, or takes the smallest gap that holds it, or else goes after the others."""
    taken: list[tuple[int, int]] = []
    spans: dict[Node, tuple[int, int]] = {}
    for number, nodes in enumerate(touched):
        ending = [node for node in nodes if last_step[node] == number]
        for node in nodes:
            size = node.size * node.dtype.itemsize
            if node in spans or node in alone or not isinstance(size, int) or size < _LARGE_BYTES:
                continue
            if replaced := [each for each in _overwritable(order, number, node) if each in ending and each in spans]:
                spans[node] = spans[replaced[0]]
                ending.remove(replaced[0])
            else:
                ends = [0, *(end for _, end in taken)]
                gaps = [(start - end, end) for end, (start, _) in zip(ends, taken, strict=False) if start - end >= size]
                start = min(gaps)[1] if gaps else ends[-1]
                spans[node] = start, start + size + -size % _PAGE_BYTES
                bisect.insort(taken, spans[node])
        for node in ending:
            if node in spans:
                taken.remove(spans[node])
    if spans:
        arena.slots.append({max(end for _, end in spans.values()): None})
        arena.slot_of |= dict.fromkeys(spans, 0)
        arena.offset_of = {node: start for node, (start, _) in spans.items()}


def _best_fit(size: int, free: list[int], typical: list[int]) -> int | None:
    """The free slot that is nearest in size, unless a small value would tie up a far larger one."""
    candidates = [slot for slot in reversed(free) if typical[slot] <= max(8 * size, 4096)]
    return min(candidates, key=lambda slot: (typical[slot] < size, abs(typical[slot] - size)), default=None)
