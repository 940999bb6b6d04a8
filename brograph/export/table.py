"""A plan as the runner's table, with its lengths still symbolic: what `runtime.compiled.Bound` makes for one call."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from brograph.ir.lengths import Length, maximum, round_up
from brograph.ir.primitives.elementwise import Check
from brograph.runtime.plan import EagerStep, Jump, Plan
from brograph.runtime.runner import PAGE_BYTES, WORD_BYTES
from brograph.runtime.table import TableBuilder


class SymbolicTable(NamedTuple):
    # A string stands for the address of that kernel.
    words: list[Length | str]
    arena_bytes: Length
    scratch_stride: Length
    # For each check, the steps that make it and what their kernels then return.
    checks: dict[Check, list[tuple[int, int]]]


class _SymbolicBuilder(TableBuilder):
    def value(self, length: Length) -> Length:
        return length

    def largest(self, sizes: Iterable[Length]) -> Length:
        # The numbers first, so that they make one term.
        return functools.reduce(maximum, sorted(dict.fromkeys(sizes), key=lambda size: not isinstance(size, int)))


def symbolic_table(plan: Plan) -> SymbolicTable:
    builder = _SymbolicBuilder(plan, {}, address_of=str)
    kernel_bytes = builder.scratch_bytes(plan.steps)
    words = [len(plan.steps), kernel_bytes]
    checks: dict[Check, list[tuple[int, int]]] = {}
    most_arguments = 0
    for number, step in enumerate(plan.steps):
        assert not isinstance(step, EagerStep), "export has no table for a custom op"
        words += builder.step(step).words()
        most_arguments = max(most_arguments, len(step.arguments))
        for returned, check in enumerate(() if isinstance(step, Jump) else step.checks, 1):
            checks.setdefault(check, []).append((number, returned))
    stride = round_up(kernel_bytes + most_arguments * WORD_BYTES, PAGE_BYTES)
    return SymbolicTable(words, builder.arena_bytes, stride, checks)
