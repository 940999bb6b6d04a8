"""Shares the slots of one arena between the values whose lives do not overlap."""

from dataclasses import dataclass

from brograph.ir.lengths import Length, estimate
from brograph.ir.node import Node
from brograph.ir.schedule.order import Order

# Only the slots that were freed last are looked at: that keeps the pass linear, and they are still in the cache.
_CANDIDATES = 32


@dataclass
class Arena:
    # For each slot, the sizes in bytes of what it holds. They may be symbolic, so offsets wait for the call.
    slots: list[dict[Length, None]]
    slot_of: dict[Node, int]


def plan_memory(order: Order) -> Arena:
    outside = {*order.graph.inputs, *map(order.owner, order.outputs)}
    touched = [
        [owner for owner in dict.fromkeys(map(order.owner, nodes)) if owner not in outside]
        for nodes in ([node for group in step for node in (*group.reads, *group.writes)] for step in order.steps)
    ]
    last_step = {node: number for number, nodes in enumerate(touched) for node in nodes}
    arena = Arena([], {})
    typical: list[int] = []
    free: list[int] = []
    for number, nodes in enumerate(touched):
        for node in nodes:
            if node in arena.slot_of:
                continue
            size = node.size * node.dtype.itemsize
            slot = _best_fit(estimate(size), free, typical)
            if slot is None:
                slot = len(arena.slots)
                arena.slots.append({})
                typical.append(0)
            else:
                free.remove(slot)
            arena.slots[slot][size] = None
            arena.slot_of[node] = slot
            typical[slot] = max(typical[slot], estimate(size))
        free.extend(arena.slot_of[node] for node in nodes if last_step[node] == number)
    return arena


def _best_fit(size: int, free: list[int], typical: list[int]) -> int | None:
    """The free slot that is nearest in size, unless a small value would tie up a far larger one."""
    candidates = [slot for slot in reversed(free[-_CANDIDATES:]) if typical[slot] <= max(8 * size, 4096)]
    return min(candidates, key=lambda slot: (typical[slot] < size, abs(typical[slot] - size)), default=None)
