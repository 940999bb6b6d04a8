"""A plan as the words of the runner's table, with a kernel's name in place of its address."""

from typing import NamedTuple

from brograph.ir.buffer import ALIGNMENT
from brograph.ir.lengths import round_up
from brograph.ir.primitives.elementwise import Check
from brograph.ir.requirements import Requirement
from brograph.runtime.plan import KernelStep, Plan, Sizing
from brograph.runtime.runner import MIN_SCRATCH_BYTES, WORD_BYTES
from brograph.runtime.table import TableBuilder


class ExportedTable(NamedTuple):
    words: list[int | str]
    # What a run needs before its own sizings ask for more.
    arena_bytes: int
    scratch_bytes: int
    # For each way to fail, the steps that can and what they then return. None is a size beyond any machine.
    failures: dict[Check | Requirement | None, list[tuple[int, int]]]


def exported_table(plan: Plan) -> ExportedTable:
    builder = TableBuilder(plan, address_of=str)
    words_bytes = round_up(builder.most_arguments * WORD_BYTES, ALIGNMENT)
    words: list[int | str] = [len(plan.steps), words_bytes]
    failures: dict[Check | Requirement | None, list[tuple[int, int]]] = {}
    for number, step in enumerate(plan.steps):
        words += builder.step(number).words()
        causes = step.checks if isinstance(step, KernelStep) else ()
        for returned, cause in enumerate((None, *step.requirements) if isinstance(step, Sizing) else causes, 1):
            failures.setdefault(cause, []).append((number, returned))
    scratch_bytes = max(builder.scratch_bytes, MIN_SCRATCH_BYTES) + words_bytes
    return ExportedTable(words, builder.arena_bytes, scratch_bytes, failures)
