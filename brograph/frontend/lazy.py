"""Computes pending nodes, and turns them into constants."""

import weakref
from collections.abc import Iterable, Sequence

from brograph.frontend import compiler
from brograph.frontend.capture import capture, nodes_lock, product_weights
from brograph.frontend.options import THREADS
from brograph.frontend.tape import note_realized
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph, in_order
from brograph.ir.node import Node
from brograph.ir.primitives.leaves import Constant, constant

_kept: weakref.WeakValueDictionary[Node, object] = weakref.WeakValueDictionary()


def keep_when_computed(node: Node, owner: object) -> None:
    """For as long as `owner` lives, settles `node` as well whenever it is computed on the way to something else.

    Otherwise a loop that assigns states and reads only its loss would recompute every earlier step each time.
    """
    with nodes_lock:
        if node.primitive is not constant:
            _kept[node] = owner


def pending_graph(roots: Sequence[Node]) -> tuple[Graph, list[Buffer], list[Node]]:
    """The graph that realizes `roots`, a buffer for each of its inputs, and the node for each of its outputs."""
    with nodes_lock:
        nodes = in_order(roots)
        targets = list(dict.fromkeys([*roots, *(node for node in nodes if node in _kept)] if _kept else roots))
        return (*capture(targets, is_weight=product_weights(nodes).__contains__), targets)


def settle(nodes: Iterable[Node]) -> None:
    """Computes the nodes in one graph. Each becomes a constant in place, for all its users, and drops its operands."""
    roots = [node for node in nodes if node.primitive is not constant]
    if not roots:
        return
    graph, buffers, targets = pending_graph(roots)
    pairs = list(zip(graph.inputs, buffers, strict=True))
    executable = compiler.build(graph, [buffer for node, buffer in pairs if node.attributes.weight])
    arrays = [buffer.array for node, buffer in pairs if not node.attributes.weight]
    results = executable.bind({}).run(arrays, THREADS.get())
    with nodes_lock:
        for node, result in zip(targets, results, strict=True):
            # Another thread may have been first.
            if node.primitive is not constant:
                note_realized(node)
                # The primitive goes last, because a node is seen to be constant without the lock.
                node.attributes, node.operands = Constant(Buffer(result)), ()
                node.primitive = constant
                _kept.pop(node, None)
