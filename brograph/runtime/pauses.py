"""A run in two parts. At a `custom` node whose function is `PAUSE` it gives its operands, and waits for its results.

That makes a forward and a backward pass one program, in which fusion decides what is kept between the two.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from brograph.ir.node import Array
from brograph.ir.primitives.custom import PAUSE
from brograph.runtime.plan import EagerStep, Jump, KernelStep, Place, Plan

# Stands for an array that a part of the run does not touch.
UNUSED = np.empty(0)


class Paused(Protocol):
    # The operands of the pause, which are the caller's to keep.
    values: list[Array]

    def resume(self, arrays: Sequence[Array], given: Sequence[Array], threads: int, again: bool) -> list[Array]:
        """The outputs, for the results `given` in any layout. Only after a call with `again` may there be another.

        Of `arrays`, those in `late_inputs` must hold what they did at the start, and the others may be `UNUSED`.
        """


def pause_of(plan: Plan) -> int:
    return next(n for n, step in enumerate(plan.steps) if isinstance(step, EagerStep) and step.custom.function is PAUSE)


def touched(steps: Iterable[Any], kind: str) -> set[int]:
    """The numbers of the inputs, or of the outputs, that these steps read or write."""
    places: list[Any] = []
    for step in steps:
        if isinstance(step, KernelStep):
            places += step.arguments
        elif isinstance(step, EagerStep):
            places += (*(operand[0] for operand in step.operands), *step.results)
        else:
            places += [step.flag] if isinstance(step, Jump) else (each.operand for each in step.instructions)
    return {place.number for place in places if isinstance(place, Place) and place.kind == kind}
