"""Computes pending nodes, and turns them into constants."""

import operator
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from brograph.compiler import driver
from brograph.compiler.options import CACHE_DIR, THREADS, code_options
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph, in_order, outline
from brograph.ir.lengths import estimate
from brograph.ir.node import Array, Node, next_serial
from brograph.ir.primitives.leaves import Constant, constant
from brograph.runtime.compiled import Compiled
from brograph.runtime.counters import counters
from brograph.runtime.executable import Bound
from brograph.system.recent import Recent
from brograph.tensor import encoding
from brograph.tensor.capture import capture, nodes_lock, product_weights
from brograph.tensor.tape import note_realized

_kept: weakref.WeakValueDictionary[Node, object] = weakref.WeakValueDictionary()

_MAX_SHORTCUT_NODES = 256
_MAX_SHORTCUT_ELEMENTS = 2**16

# How much may be made, in data and in nodes, between two looks at what unread results keep alive.
BUDGET_BYTES = 2**25
NODE_BYTES = 512
_COUNTED_BYTES = 4096
# Without data only chains grow, and their ends are among the last results before a sweep.
_LAST_NODES = 4096


class _Pace:
    """When `backlog` starts to note results and when it sweeps them, as serial numbers of nodes.

    Threads share it without a lock: a lost update only moves a sweep.
    """

    __slots__ = ("sweep_at", "watch_from")

    def __init__(self) -> None:
        self.restart(0)

    def count(self, size: int) -> None:
        """Brings the next sweep closer, for a new constant of `size` bytes."""
        if size >= _COUNTED_BYTES:
            self.sweep_at -= size // NODE_BYTES
            self.watch_from = 0

    def restart(self, pending: int) -> None:
        """The more nodes are `pending`, the longer the wait, which keeps the cost of sweeping linear."""
        self.sweep_at = next_serial() + max(BUDGET_BYTES // NODE_BYTES, pending)
        self.watch_from = self.sweep_at - _LAST_NODES


pace = _Pace()


class _Shortcut(NamedTuple):
    """A small graph that has been realized before. Capturing and binding it again would take longer than running it."""

    bound: Bound
    # The places of its inputs among the values that `outline` finds.
    inputs: list[int]
    kernels: int
    cache_dir: Path


_shortcuts: Recent[_Shortcut] = Recent(64)
# These spare calls in Python, which are most of a small graph's time.
_array_of, _new_tuple = operator.attrgetter("array"), tuple.__new__


def keep_when_computed(node: Node, owner: object) -> None:
    """For as long as `owner` lives, settles `node` as well whenever it is computed on the way to something else.

    Otherwise a loop that assigns states and reads only its loss would recompute every earlier step each time.
    """
    with nodes_lock:
        if node.primitive is not constant:
            _kept[node] = owner


def kept_nodes() -> list[Node]:
    """The pending values of states. To be called under `nodes_lock`."""
    return list(_kept)


def pending_graph(roots: Sequence[Node]) -> tuple[Graph, list[Buffer], list[Node]]:
    """The graph that realizes `roots`, a buffer for each of its inputs, and the node for each of its outputs."""
    with nodes_lock:
        nodes = in_order(roots)
        targets = list(dict.fromkeys([*roots, *(node for node in nodes if node in _kept)] if _kept else roots))
        return (*capture(targets, is_weight=product_weights(nodes).__contains__), targets)


def settle(nodes: list[Node]) -> list[Node]:
    """Computes the nodes in one graph, and returns them as constants.

    Each becomes one in place, for all its users, and drops its operands. But a signal's handler gets copies, if the
    code that it interrupts is walking the nodes.
    """
    roots = nodes if len(nodes) == 1 else [node for node in nodes if node.primitive is not constant]
    if not roots or (roots is nodes and nodes[0].primitive is constant):
        return nodes
    if nodes_lock._is_owned():  # type: ignore[attr-defined]
        nodes = _duplicates(nodes)
        roots = [node for node in nodes if node.primitive is not constant]
    bound, arrays, targets = _prepared(list(dict.fromkeys(roots)) if len(roots) > 1 else roots)
    results = bound.run(arrays, THREADS.get())
    with nodes_lock:
        for number, node in enumerate(targets):
            # Another thread may have been first.
            if node.primitive is not constant:
                note_realized(node)
                result = results[number]
                node.settle(constant, _new_tuple(Constant, (Buffer(result),)))
                pace.count(result.nbytes)
                if _kept:
                    _kept.pop(node, None)
    return nodes


def _duplicates(nodes: list[Node]) -> list[Node]:
    copies: dict[Node, Node] = {}
    for node in in_order(nodes):
        operands = tuple([copies[operand] for operand in node.operands])
        copies[node] = Node(node.primitive, operands, node.attributes, node.shape, node.dtype, node.source)
    return [copies[node] for node in nodes]


def _prepared(roots: list[Node]) -> tuple[Bound, list[Array], list[Node]]:
    """What computes the distinct `roots`, the arrays that it reads, and the node for each of its outputs."""
    with nodes_lock:
        options = code_options()
        limit = 0 if options.eager else _MAX_SHORTCUT_NODES
        form, nodes, constants = outline(roots, limit)
        key = form, options
        # A shortcut settles nothing but the roots.
        is_short = len(nodes) <= limit and not (_kept and any(node in _kept for node in nodes[len(roots) :]))
        if is_short and (known := _shortcuts.get(key)) and known.cache_dir is CACHE_DIR.get():
            counters.cache_hits += known.kernels
            return known.bound, [*map(_array_of, map(constants.__getitem__, known.inputs))], roots
        graph, buffers, targets = pending_graph(roots)
    pairs = list(zip(graph.inputs, buffers, strict=True))
    weights = [buffer for node, buffer in pairs if node.attributes.weight]
    executable = encoding.build(graph, weights)
    bound = executable.bind({})
    # A shortcut must keep nothing large alive: neither weights nor an arena.
    is_small = is_short and all(estimate(node.size) <= _MAX_SHORTCUT_ELEMENTS for node in graph.nodes)
    if is_small and not weights and isinstance(executable, Compiled):
        inputs = list(map(constants.index, buffers))
        _shortcuts.put(key, _Shortcut(bound, inputs, len(driver.launched(executable.code.plan)), CACHE_DIR.get()))
    return bound, [buffer.array for node, buffer in pairs if not node.attributes.weight], targets
