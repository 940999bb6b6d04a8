"""A compiled graph as plain data: what to call, with what, and where each value lives. It holds no code or weights."""

import enum
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from brograph.ir.buffer import Layout
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.primitives.custom import Custom
from brograph.ir.primitives.elementwise import Check
from brograph.ir.requirements import Requirement

# The cell that counts the bytes taken from the heap. No cell has the number 0.
HEAP_TOP = 1


class Cell(NamedTuple):
    """A word that a `Sizing` fills. Steps have one for each symbolic length, so one table serves every call."""

    number: int


class Place(NamedTuple):
    """`offset` bytes, and as many as `cell` holds, into some memory.

    That is one of the call's arrays, of the plan's outputs or weights, or of the arena's slots; the array of the call's
    lengths; or the heap, which follows the slots and holds the values of symbolic size.
    """

    kind: Literal["input", "output", "weight", "slot", "lengths", "heap"]
    number: int = 0
    offset: int = 0
    cell: int = 0


class KernelStep(NamedTuple):
    symbol: str
    tasks: int | Cell
    # The most into which each task may be cut.
    shards: int | Cell
    # Where that is symbolic, a `Sizing` reserves it.
    scratch_bytes: int
    flush_subnormals: bool
    arguments: tuple[Place | Cell | int, ...]
    # What it means when the kernel returns 1, 2, ...
    checks: tuple[Check, ...]


class Operation(enum.IntEnum):
    """Most give the cell `to` a value, from the cell `left` and the operand."""

    SET = 0
    # The `int64` at a place.
    LOAD = 1
    ADD = 2
    MULTIPLY = 3
    DIVIDE = 4
    MODULO = 5
    MIN = 6
    MAX = 7
    # Unless `left` is at most the operand, fails with the number `to`.
    REQUIRE = 8
    # `to` has a value's offset in the heap, and the next cell its room. If that is less than the operand, it moves.
    ALLOCATE = 9
    # Comes last. Asks for an arena that holds the heap, which is at the operand, and for `left` bytes of scratch.
    RESERVE = 10


class Instruction(NamedTuple):
    operation: int
    to: int
    left: int
    operand: Place | Cell | int


class Sizing(NamedTuple):
    """Computes the lengths and places that the steps up to the next one use."""

    instructions: tuple[Instruction, ...]
    # What it means when it fails with 2, 3, ... With 1, a size is beyond any machine.
    requirements: tuple[Requirement, ...]


class Jump(NamedTuple):
    """If the bool at `flag` is `when`, the next step is `distance` steps from this one.

    A loop is a jump past its end if the flag is false, the steps of its body, and a jump back to those if it is true.
    """

    flag: Place
    when: bool
    distance: int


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
    # Where the run leaves it, if its size is not known beforehand.
    place: Place | None = None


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
    steps: tuple[KernelStep | Sizing | Jump | EagerStep, ...]
    span_ends: tuple[int, ...]
    # Every function that the steps need, the kernels' callees included.
    symbols: tuple[str, ...]
    input_count: int
    outputs: tuple[Output, ...]
    weights: tuple[Weight, ...]
    folds: tuple[Fold, ...]
    # The bytes of each.
    slots: tuple[int, ...]
    cell_count: int
    # The symbolic lengths that a call gives as an array, and the cell of each that the run itself finds.
    given: tuple[str, ...]
    measured: tuple[tuple[str, int], ...]
    # Those that need only the call's lengths. A `Sizing` checks the others.
    requirements: tuple[Requirement, ...]
    # No step before this one writes over an input.
    first_write: int
    # The CPU features beyond the target's level that the functions use.
    extras: tuple[str, ...] = ()

    def spans(self) -> list[range]:
        """For each step of the schedule, the numbers of the steps here."""
        return list(itertools.starmap(range, itertools.pairwise([0, *self.span_ends])))

    def span_symbols(self) -> list[str | None]:
        """The kernel of each span that is one."""
        spans = (
            [step for step in self.steps[span.start : span.stop] if type(step) is not Sizing] for span in self.spans()
        )
        return [steps[0].symbol if steps and isinstance(steps[0], KernelStep) else None for steps in spans]
