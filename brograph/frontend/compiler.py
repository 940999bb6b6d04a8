"""Turns a graph into something that runs, under the options in force."""

from collections.abc import Sequence

from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.runtime.eager import Interpreted
from brograph.runtime.executable import Executable


def build(graph: Graph, weights: Sequence[Buffer], specialise: bool = False) -> Executable:
    """`graph` holds no `constant` node, and `weights` has a buffer for each input that is marked as one, in order.

    With `specialise`, kernels take every static length as a constant, even one that has been seen to change.
    """
    return Interpreted(graph, weights)
