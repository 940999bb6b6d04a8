"""A plan as the runner's table, with its lengths still symbolic: what `runtime.compiled.Bound` makes for one call."""

import functools
import itertools
from typing import NamedTuple

from brograph.ir import lengths
from brograph.ir.buffer import ALIGNMENT
from brograph.ir.lengths import Length
from brograph.ir.primitives.elementwise import Check
from brograph.runtime import runner as native
from brograph.runtime.plan import EagerStep, Jump, Place, Plan

_WORD_BYTES = 8
_PAGE_BYTES = 4096


class SymbolicTable(NamedTuple):
    # A string stands for the address of that kernel.
    words: list[Length | str]
    arena_bytes: Length
    scratch_stride: Length
    # For each check, the steps that make it and what their kernels then return.
    checks: dict[Check, list[tuple[int, int]]]


def symbolic_table(plan: Plan) -> SymbolicTable:
    """The runner's arrays are the inputs, the states, the outputs and then the weights."""
    fresh = itertools.count(plan.input_count)
    outputs = [next(fresh) if each.updates is None else each.updates for each in plan.outputs]
    first_weight = next(fresh)
    sizes = (lengths.round_up(_largest(*slot), ALIGNMENT) for slot in plan.slots)
    *slot_offsets, arena_bytes = itertools.accumulate(sizes, initial=0)

    def argument(value: Place | Length) -> tuple[Length, Length]:
        if not isinstance(value, Place):
            return native.LITERAL, value
        kind, number, offset = value
        if kind == "slot":
            return native.ARENA, slot_offsets[number] + offset
        array = number if kind == "input" else outputs[number] if kind == "output" else first_weight + number
        return native.FIRST_ARRAY + array, offset

    words: list[Length | str] = []
    checks: dict[Check, list[tuple[int, int]]] = {}
    scratch_sizes: list[Length] = [native.MIN_SCRATCH_BYTES]
    most_arguments = 0
    for number, step in enumerate(plan.steps):
        assert not isinstance(step, EagerStep), "export has no table for a custom op"
        words += (0, 0, 0) if isinstance(step, Jump) else (step.symbol, step.tasks, int(step.flush_subnormals))
        words += (len(step.arguments), *itertools.chain.from_iterable(map(argument, step.arguments)))
        most_arguments = max(most_arguments, len(step.arguments))
        if isinstance(step, Jump):
            continue
        for returned, check in enumerate(step.checks, 1):
            checks.setdefault(check, []).append((number, returned))
        scratch_sizes.append(step.scratch_bytes)
    kernel_bytes = lengths.round_up(_largest(*scratch_sizes), ALIGNMENT)
    stride = lengths.round_up(kernel_bytes + most_arguments * _WORD_BYTES, _PAGE_BYTES)
    return SymbolicTable([len(plan.steps), kernel_bytes, *words], arena_bytes, stride, checks)


def _largest(*sizes: Length) -> Length:
    # The numbers first, so that they make one term.
    return functools.reduce(lengths.maximum, sorted(dict.fromkeys(sizes), key=lambda size: not isinstance(size, int)))
