"""Shares the slots of one arena between the values whose lives do not overlap."""

from collections.abc import Collection
from dataclasses import dataclass

from brograph.ir.bodies import is_sized_apart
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
    # For each step, the slots that it is the first to use.
    opened: list[list[int]]
    # The slots of the values whose memory is handed on, which hold nothing else.
    handed_on: set[int]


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
    typical: list[int] = []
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
        free.extend(arena.slot_of[node] for node in nodes if last_step[node] == number and node not in alone)
        if is_sized_apart(order.steps[number][0].roots[0]):
            first_unsettled = len(arena.slots)
    arena.handed_on.update(arena.slot_of[node] for node in alone if node in arena.slot_of)
    return arena


def _best_fit(size: int, free: list[int], typical: list[int]) -> int | None:
    """The free slot that is nearest in size, unless a small value would tie up a far larger one."""
    candidates = [slot for slot in reversed(free) if typical[slot] <= max(8 * size, 4096)]
    return min(candidates, key=lambda slot: (typical[slot] < size, abs(typical[slot] - size)), default=None)
