"""Trades time for memory in a gradient."""

import functools
from collections.abc import Callable
from typing import Any

from brograph.ir import dtypes
from brograph.ir.bodies import Body, lifted, types_of
from brograph.ir.graph import defined_by
from brograph.ir.node import Node, next_serial
from brograph.ir.primitives.composites import straight_through
from brograph.ir.primitives.custom import results_of
from brograph.ir.primitives.recomputed import recomputed
from brograph.tensor import trees
from brograph.tensor.capture import nodes_lock
from brograph.tensor.tape import open_tapes
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Tree
from brograph.transforms.gradients import require_function


def checkpoint(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, but its gradient keeps only what `fn` was given, and computes the values in between again.

    `fn` itself is called once, so it may assign states, and its dropout drops the same elements both times.
    """
    require_function("checkpoint", fn)

    @functools.wraps(fn, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Tree:
        start, returned = next_serial(), fn(*args, **kwargs)
        if not open_tapes():
            return returned

        def is_kept(node: Node) -> bool:
            """Python functions are not called twice, and a length is found only once."""
            several = node.operands[0] if node.name == "result" else None
            return node.serial < start or (
                several is not None and (several.name == "custom" or bool(defined_by(several)))
            )

        with nodes_lock:
            floats = (
                each._node
                for each in trees.leaves(returned)
                if isinstance(each, Tensor) and each.dtype in dtypes.INEXACT
            )
            values = list(dict.fromkeys(node for node in floats if not is_kept(node)))
            graph, captured = lifted([], values, [], is_kept)
        ruled = results_of(recomputed(*captured, body=Body(graph), results=types_of(values)))
        new = {value: Tensor(straight_through(rule, value)) for rule, value in zip(ruled, values, strict=True)}
        if not new:
            return returned
        return trees.map_with_paths(
            lambda _, leaf: new.get(leaf._node, leaf) if isinstance(leaf, Tensor) else leaf, returned
        )

    return checkpointed
