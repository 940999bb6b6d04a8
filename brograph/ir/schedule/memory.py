"""Shares the slots of one arena between the values whose lives do not overlap."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass, field

from brograph.ir.bodies import is_sized_apart
from brograph.ir.lengths import Length, estimate
from brograph.ir.node import Node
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
    touched = [
        [owner for owner in dict.fromkeys(map(order.owner, nodes)) if owner not in outside]
        for nodes in ([node for group in step for node in (*group.reads, *group.writes)] for step in order.steps)
    ]
    last_step = {node: number for number, nodes in enumerate(touched) for node in nodes}
    arena = Arena([], {}, [[] for _ in touched], set())
    _place_large_values(arena, touched, last_step, alone)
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


def _place_large_values(arena: Arena, touched: list[list[Node]], last_step: dict[Node, int], alone: set[Node]) -> None:
    """Each takes the smallest gap that holds it, or else goes after the others."""
    taken: list[tuple[int, int]] = []
    spans: dict[Node, tuple[int, int]] = {}
    for number, nodes in enumerate(touched):
        for node in nodes:
            size = node.size * node.dtype.itemsize
            if node not in spans and node not in alone and isinstance(size, int) and size >= _LARGE_BYTES:
                ends = [0, *(end for _, end in taken)]
                gaps = [(start - end, end) for end, (start, _) in zip(ends, taken, strict=False) if start - end >= size]
                start = min(gaps)[1] if gaps else ends[-1]
                spans[node] = start, start + size + -size % _PAGE_BYTES
                bisect.insort(taken, spans[node])
        for node in nodes:
            if node in spans and last_step[node] == number:
                taken.remove(spans[node])
    if spans:
        arena.slots.append({max(end for _, end in spans.values()): None})
        arena.slot_of |= dict.fromkeys(spans, 0)
        arena.offset_of = {node: start for node, (start, _) in spans.items()}


def _best_fit(size: int, free: list[int], typical: list[int]) -> int | None:
    """The free slot that is nearest in size, unless a small value would tie up a far larger one."""
    candidates = [slot for slot in reversed(free) if typical[slot] <= max(8 * size, 4096)]
    return min(candidates, key=lambda slot: (typical[slot] < size, abs(typical[slot] - size)), default=None)
