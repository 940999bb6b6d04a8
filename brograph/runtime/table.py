"""Turns a plan's steps into the runner's, and its places into arrays and offsets. The C export does so too."""

import itertools
from collections.abc import Callable
from typing import Any

from brograph.ir.buffer import ALIGNMENT
from brograph.ir.lengths import round_up
from brograph.runtime.plan import Cell, Jump, KernelStep, Place, Plan, Sizing
from brograph.runtime.runner import ARENA, CELL, FIRST_ARRAY, JUMP, LITERAL, SIZING, WORD_BYTES, Step, Table

_JUMP_ARGUMENTS = 4


class TableBuilder:
    """The runner's arrays are the call's, the outputs that are made before a run, the weights, and the lengths."""

    def __init__(self, plan: Plan, address_of: Callable[[str], Any]) -> None:
        self._steps, self._address_of = plan.steps, address_of
        fresh = itertools.count(plan.input_count)
        # None for an output that is left in the arena.
        self.output_arrays = [
            None if each.place else next(fresh) if each.updates is None else each.updates for each in plan.outputs
        ]
        self._first_weight = next(fresh)
        self._lengths_array = self._first_weight + len(plan.weights)
        sizes = (round_up(size, ALIGNMENT) for size in (plan.cell_count * WORD_BYTES, *plan.slots))
        *self._slot_offsets, self.arena_bytes = itertools.accumulate(sizes)
        kernels = [step for step in plan.steps if isinstance(step, KernelStep)]
        self.scratch_bytes = max((step.scratch_bytes for step in kernels), default=0)
        self.most_arguments = max([_JUMP_ARGUMENTS, *(len(step.arguments) for step in kernels)])

    def table(self, numbers: range) -> Table:
        return Table(map(self.step, numbers), self.arena_bytes, self.scratch_bytes, self.most_arguments)

    def step(self, number: int) -> Step:
        step = self._steps[number]
        if isinstance(step, Jump):
            first, last = sorted([number, number + step.distance])
            passed = sum(map(_argument_count, self._steps[first:last])) * (1 if step.distance > 0 else -1)
            words: list[Place | int] = [step.flag, int(step.when), step.distance, passed]
            return Step(JUMP, 0, False, list(map(self.argument, words)))
        if isinstance(step, Sizing):
            pairs: Any = (
                (operation | to << 8 | left << 35, operand) for operation, to, left, operand in step.instructions
            )
            return Step(SIZING, 0, False, list(map(self.argument, itertools.chain.from_iterable(pairs))))
        assert isinstance(step, KernelStep), "a custom op is in no table"
        tasks, shards = (-each.number if isinstance(each, Cell) else each for each in (step.tasks, step.shards))
        # Most arguments are plain numbers.
        arguments = [(LITERAL, each) if type(each) is int else self.argument(each) for each in step.arguments]
        return Step(self._address_of(step.symbol), tasks, step.flush_subnormals, arguments, shards)

    def argument(self, argument: Place | Cell | int) -> tuple[int, int]:
        if isinstance(argument, Cell):
            return LITERAL + argument.number * CELL, 0
        if not isinstance(argument, Place):
            return LITERAL, argument
        kind, number, offset, cell = argument
        if kind in ("slot", "heap"):
            return ARENA + cell * CELL, offset + (self._slot_offsets[number] if kind == "slot" else self.arena_bytes)
        array: Any = number
        if kind == "output":
            array = self.output_arrays[number]
        elif kind != "input":
            array = self._first_weight + number if kind == "weight" else self._lengths_array
        return FIRST_ARRAY + array + cell * CELL, offset


def _argument_count(step: Any) -> int:
    if isinstance(step, Sizing):
        return 2 * len(step.instructions)
    return _JUMP_ARGUMENTS if isinstance(step, Jump) else len(step.arguments)
