"""Turns a plan's steps into the runner's: its places into arrays and offsets, and its lengths into words."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from brograph.ir.buffer import ALIGNMENT
from brograph.ir.lengths import Length, evaluate, round_up
from brograph.runtime.plan import Jump, KernelStep, Place, Plan
from brograph.runtime.runner import ARENA, FIRST_ARRAY, LITERAL, MIN_SCRATCH_BYTES, Step


class TableBuilder:
    """For one value of each symbol. The C export overrides `value` and `largest`, to leave the lengths symbolic."""

    def __init__(self, plan: Plan, symbols: Mapping[str, int], address_of: Callable[[str], Any]) -> None:
        self.symbols, self._address_of = symbols, address_of
        self._values: dict[Length, int] = {}
        # The runner's arrays are the call's, the fresh outputs, and then the weights.
        fresh = itertools.count(plan.input_count)
        self.output_arrays = [next(fresh) if each.updates is None else each.updates for each in plan.outputs]
        self._first_weight = next(fresh)
        sizes: Iterable[Any] = (round_up(self.largest(slot), ALIGNMENT) for slot in plan.slots)
        *self._slot_offsets, self.arena_bytes = itertools.accumulate(sizes, initial=0)

    def value(self, length: Length) -> Any:
        if isinstance(length, int):
            return length
        value = self._values.get(length)
        if value is None:
            value = self._values[length] = evaluate(length, self.symbols)
        return value

    def largest(self, sizes: Iterable[Length]) -> Any:
        return max(map(self.value, sizes))

    def scratch_bytes(self, steps: Iterable[object]) -> Any:
        """What the kernels of `steps` may use of each thread's scratch."""
        sizes = [step.scratch_bytes for step in steps if isinstance(step, KernelStep)]
        return round_up(self.largest([MIN_SCRATCH_BYTES, *sizes]), ALIGNMENT)

    def step(self, step: KernelStep | Jump) -> Step:
        # Most arguments are plain numbers.
        arguments = [(LITERAL, each) if type(each) is int else self.argument(each) for each in step.arguments]
        if isinstance(step, Jump):
            return Step(0, 0, False, arguments)
        return Step(self._address_of(step.symbol), self.value(step.tasks), step.flush_subnormals, arguments)

    def argument(self, argument: Place | Length) -> tuple[int, Any]:
        if not isinstance(argument, Place):
            return LITERAL, self.value(argument)
        kind, number, offset = argument
        if kind == "slot":
            return ARENA, self._slot_offsets[number] + self.value(offset)
        if kind != "input":
            number = self.output_arrays[number] if kind == "output" else self._first_weight + number
        return FIRST_ARRAY + number, self.value(offset)
