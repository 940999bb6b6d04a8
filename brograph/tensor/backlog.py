"""Keeps what unread results hold on to within bounds, as in a loop of `total = total + mean(batch)`.

From time to time, as `lazy.pace` says, the results that are much smaller than the data and nodes that only they keep
alive are computed. A model's forward pass is not among them, because its weights have other owners.
"""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field

from brograph.ir.graph import in_order
from brograph.ir.lengths import estimate
from brograph.ir.node import Node
from brograph.ir.primitives.leaves import constant
from brograph.tensor.capture import nodes_lock
from brograph.tensor.lazy import BUDGET_BYTES, NODE_BYTES, kept_nodes, pace, settle
from brograph.tensor.stack import active_trace
from brograph.tensor.tape import open_tapes
from brograph.tensor.tensor import Tensor

# Results are computed if that frees this many times their size, and enough to be worth a launch.
_GAIN = 3
_LEAST_BYTES = 2**14

_results: list[weakref.ref[Node]] = []


@dataclass(eq=False)
class _Part:
    """Pending nodes that something outside the graph holds, and the bytes that nothing but they keep alive."""

    held: list[Node] = field(default_factory=list)
    burden: int = 0


def watched(result: Tensor) -> Tensor:
    """For the result of an op that loops accumulate with, or that makes little out of much."""
    node = result._node
    if node.serial >= pace.watch_from and active_trace() is None:
        _results.append(weakref.ref(node))
        if node.serial >= pace.sweep_at and not open_tapes():
            _sweep()
    return result


def _sweep() -> None:
    has_data = pace.watch_from == 0
    with nodes_lock:
        nodes = _pending()
        parts = [part for part in _parts(nodes) if _is_worth_computing(part)]
        pace.restart(len(nodes))
        del nodes
    if sum(part.burden for part in parts) >= BUDGET_BYTES // 2:
        stuck = 0
        # Each by itself, so that the steps of a loop share one plan.
        for part in parts:
            try:
                settle(part.held)
            except Exception:
                # It stays pending, and raises the same error when it is read.
                stuck += part.burden
        with nodes_lock:
            pace.restart(len(_pending()) + stuck // NODE_BYTES)
    if has_data:  # The latest batch may have results still to come.
        pace.watch_from = 0


def _pending() -> list[Node]:
    """The results and states that are still to be computed, with all that they depend on. Forgets the other results."""
    count = len(_results)
    _results[:count] = [each for each in _results[:count] if (node := each()) is not None and node.operands]
    return in_order([*filter(None, (each() for each in _results[:])), *kept_nodes()])


def _is_worth_computing(part: _Part) -> bool:
    return part.burden >= max(_GAIN * sum(map(_bytes, part.held)), _LEAST_BYTES)


def _bytes(node: Node) -> int:
    return estimate(node.size) * node.dtype.itemsize


def _parts(nodes: list[Node]) -> list[_Part]:
    """Held nodes are in one part if they share a node that is not held. `nodes` are in order, and so are the parts."""
    held = _held_from_outside(nodes)
    part_of: dict[Node, _Part] = {}
    joined: dict[_Part, _Part] = {}

    def whole(part: _Part) -> _Part:
        while part in joined:
            part = joined[part]
        return part

    parts = []
    for root in nodes:
        if root not in held or not root.operands:
            continue
        parts.append(part := _Part([root]))
        stack = list(root.operands)
        while stack:
            node = stack.pop()
            if node in held:
                continue
            if node not in part_of:
                part_of[node] = part
                part.burden += NODE_BYTES + (_bytes(node) if node.primitive is constant else 0)
                stack += node.operands
            elif (other := whole(part_of[node])) is not part:
                other.held += part.held
                other.burden += part.burden
                joined[part] = other
                part = other
    return [part for part in parts if part not in joined]


def _held_from_outside(nodes: list[Node]) -> set[Node]:
    """The nodes with more references than the graph explains, as the garbage collector finds its roots.

    A wrong guess costs only time or memory. A node with several results has no value to keep, and never counts.
    """
    uses = Counter(operand for node in nodes for operand in node.operands)
    # One that only a list and `uses` refer to shows how many references the counting itself adds.
    probed = [Node(constant, (), None, (), nodes[0].dtype, None)] if nodes else []
    uses.update(dict.fromkeys([*probed, *nodes], 0))
    least = sum(map(sys.getrefcount, probed))
    counts = list(map(sys.getrefcount, nodes))
    pairs = zip(nodes, counts, strict=True)
    return {node for node, count in pairs if count > least + uses[node] and not hasattr(node.attributes, "results")}
