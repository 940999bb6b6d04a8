"""Descriptions of code. Each is a frozen value that decides its LLVM IR entirely, so equal ones are compiled once."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from brograph.codegen.target import Target
from brograph.ir.buffer import Layout
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.primitives.elementwise import Check

# A kernel's scratch memory begins with room for the value that a check refuses.
SCRATCH_HEADER = 64


class Op(NamedTuple):
    """One step of a kernel's elementwise body. Its operands are the numbers of earlier steps.

    `name` is an elementwise primitive, or one of these:

    - `index`: the loop index called `detail`
    - `word`: the kernel argument called `detail`
    - `constant`: `detail` itself
    - `coarse` (index): its quotient by `detail`. Vectors of it start at multiples of their lanes
    - `precedes` (position, length): `less`, of numbers that are far from overflowing
    - `at_least`, `at_most` (value, bound): `maximum` and `minimum`, of a bound that is neither zero nor NaN
    - `multiplier` (length): what stands in for a division by it
    - `quotient` (position, length, its multiplier) and `modulo` (position, length, their quotient)
    - `load` (position, and perhaps a guard): from the pointer called `detail`
    - `look_up` (a `uint8`): that one of the 256 bytes at the pointer called `detail`
    - `store` (position, value, and perhaps a guard): `detail` is the pointer, and "set" or how to combine
    - `check` (value, whether it is valid): `detail` is what the kernel returns if it is not
    - `reduce` (value): over the inner loops, combined by `detail`
    - `given`: the value called `detail` that the template computes, such as an element of a product
    """

    name: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


class Word(NamedTuple):
    """A kernel argument. If the kernel is specialised on it, it has a `constant`, and the word itself is not read."""

    name: str
    is_pointer: bool
    constant: int | None = None

    def __str__(self) -> str:
        return f"%word.{self.name}" if self.constant is None else str(self.constant)


class Unit:
    """One LLVM module, which defines the function `symbol`."""

    @property
    def symbol(self) -> str:
        return f"bg_{self.label}_{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def source(self, target: Target) -> str:
        raise NotImplementedError

    def extras(self, target: Target) -> tuple[str, ...]:
        """The features beyond the target's level that the code uses."""
        return ()

    def callees(self) -> tuple["Unit", ...]:
        return ()


class KernelSpec:
    """A kernel, whatever its sizes are."""

    def source(self, kernel: "Kernel", target: Target) -> str:
        raise NotImplementedError

    def callees(self) -> tuple[Unit, ...]:
        return ()


@dataclass(frozen=True)
class Kernel(Unit):
    """A function as `runner.ll.j2` calls it for a task, which returns 0 or the number of the check that failed."""

    spec: KernelSpec
    words: tuple[Word, ...]

    @property
    def label(self) -> str:
        return type(self.spec).__name__.lower()

    @property
    def word(self) -> Mapping[str, Word]:
        return {word.name: word for word in self.words}

    def source(self, target: Target) -> str:
        return self.spec.source(self, target)

    def callees(self) -> tuple[Unit, ...]:
        return self.spec.callees()


class Pointer(NamedTuple):
    """Element `offset` of the buffer of a stored node or an input.

    With a layout it is a packed copy, of a weight or of a view of what a loop's body only reads.
    """

    node: Node
    offset: Length = 0
    layout: Layout | None = None


@dataclass
class Launch:
    """A group, lowered: a spec and what to call it with."""

    spec: KernelSpec
    arguments: dict[str, Pointer | Length]
    # The arguments that the code gains from having as constants.
    sizes: set[str]
    tasks: Length
    scratch_bytes: Length = SCRATCH_HEADER
    checks: list[Check] = field(default_factory=list)
    flush_subnormals: bool = False
    # Into how many shards the runner may cut each task, if it has more threads than tasks. No bit may depend on that.
    shards: Length = 1
