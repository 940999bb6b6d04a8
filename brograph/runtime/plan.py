"""A compiled graph as plain data: what to call, with what, and where each value lives. It holds no code or weights."""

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
    steps: tuple[KernelStep | EagerStep, ...]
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
