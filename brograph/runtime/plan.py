"""A compiled graph as plain data: what to call, with what, and where each value lives. It holds no code or weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from brograph.ir.buffer import Layout
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.primitives.custom import Custom
from brograph.ir.primitives.elementwise import Check
from brograph.ir.requirements import Requirement


class Place(NamedTuple):
    """`offset` bytes into one of the call's arrays, of the plan's outputs or weights, or of the arena's slots."""

    kind: Literal["input", "output", "weight", "slot"]
    number: int
    offset: Length = 0


class KernelStep(NamedTuple):
    symbol: str
    tasks: Length
    scratch_bytes: Length
    flush_subnormals: bool
    arguments: tuple[Place | Length, ...]
    # What it means when the kernel returns 1, 2, ...
    checks: tuple[Check, ...]


class Jump(NamedTuple):
    """If the bool at `flag` is `when`, the next step is `distance` steps from this one.

    A loop is a jump past its end if the flag is false, the steps of its body, and a jump back to those if it is true.
    """

    flag: Place
    when: bool
    distance: int
    # How many arguments the steps from this one up to that one have, with the sign of `distance`.
    arguments_passed: int

    @property
    def arguments(self) -> tuple[Place, int, int, int]:
        return self.flag, int(self.when), self.distance, self.arguments_passed


def looped(flag: Place, body: Sequence[KernelStep | Jump]) -> list[KernelStep | Jump]:
    """The steps that repeat `body` while `flag` is true."""
    inside = sum(len(step.arguments) for step in body)
    back = Jump(flag, True, -len(body), -inside)
    return [Jump(flag, False, len(body) + 2, inside + 2 * len(back.arguments)), *body, back]


class EagerStep(NamedTuple):
    """A user's NumPy function. A result that nothing reads has no place."""

    custom: Custom
    operands: tuple[tuple[Place, Shape, DType], ...]
    results: tuple[Place | None, ...]


class Output(NamedTuple):
    shape: Shape
    dtype: DType
    # The call's array that it is written over, if it is a state's new value.
    updates: int | None


class Weight(NamedTuple):
    """Sources are numbered through the given weights and then the folded ones."""

    source: int
    layout: Layout | None


class Fold(NamedTuple):
    """A weight that is computed from the given weights numbered `sources`, by a graph in its text form."""

    graph: str
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    steps: tuple[KernelStep | Jump | EagerStep, ...]
    # Every function that the steps need, the kernels' callees included.
    symbols: tuple[str, ...]
    input_count: int
    outputs: tuple[Output, ...]
    weights: tuple[Weight, ...]
    folds: tuple[Fold, ...]
    # A slot is as large as the largest of its sizes in bytes.
    slots: tuple[tuple[Length, ...], ...]
    requirements: tuple[Requirement, ...]
    # No step before this one writes over an input.
    first_write: int
    # The CPU features beyond the target's level that the functions use.
    extras: tuple[str, ...] = ()

    def spans(self) -> list[range]:
        """The numbers of the steps, with all those of an outermost loop together and each other by itself."""
        spans, start = [], 0
        while start < len(self.steps):
            step = self.steps[start]
            spans.append(range(start, start + (step.distance if isinstance(step, Jump) else 1)))
            start = spans[-1].stop
        return spans

    def span_symbols(self) -> list[str | None]:
        """The kernel of each span that is one."""
        firsts = (self.steps[span.start] for span in self.spans())
        return [step.symbol if isinstance(step, KernelStep) else None for step in firsts]
