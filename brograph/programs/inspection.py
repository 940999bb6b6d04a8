"""Looking inside: the counters, and the IR at each stage."""

import contextlib
import dataclasses

from brograph.ir.node import blaming
from brograph.programs.program import Program
from brograph.runtime.counters import Counters, counters
from brograph.system.interrupts import uninterrupted
from brograph.tensor import encoding, trees
from brograph.tensor.lazy import pending_graph
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Tree


def stats() -> Counters:
    """A snapshot of the process's `traces`, `kernels_compiled`, `cache_hits`, `kernel_launches` and `eager_ops`."""
    return dataclasses.replace(counters)


def label(name: str) -> contextlib.AbstractContextManager[None]:
    """Names the work that is built in a `with` block, in profiles and in the errors of later calls."""
    if not isinstance(name, str):
        raise TypeError(f"label: the name must be a string, but got {name!r}")
    return blaming((name, 0))


def dump(tensor_or_program: Tree, stage: str = "graph") -> str:
    """The IR of a program, or of what realizing a tensor or a tree of them would compute. Nothing is run."""
    with uninterrupted():
        from brograph.compiler.listing import stage_text

    if isinstance(tensor_or_program, Program):
        return stage_text(tensor_or_program.graph, stage)
    leaves = trees.leaves(tensor_or_program)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"dump: takes a Program, a tensor or a tree of tensors, but got {type(leaf).__name__}")
    graph, _, _ = pending_graph([leaf._node for leaf in leaves])
    rewritten = encoding.rewrite(graph)
    return stage_text(rewritten.graph if rewritten else graph, stage)
