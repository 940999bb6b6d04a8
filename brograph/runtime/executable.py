"""What a call runs: a graph that has its weights, whether compiled or interpreted."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from brograph.ir.buffer import Buffer
from brograph.ir.dtypes import DType
from brograph.ir.node import Array


class Outcome(enum.Enum):
    """What a run has done to its updated inputs."""

    UNTOUCHED = enum.auto()
    WRITTEN = enum.auto()
    DAMAGED = enum.auto()


class Progress:
    """How far a run has got, for a signal's handler on its own thread, or for its caller after an exception.

    A run sets `finish` before its first write, and `outcome` when it ends. A handler cannot wait for the run that it
    has interrupted, so `finish` completes the writes if they have begun. It may be called again, and the run goes on
    afterwards without changing them.
    """

    finish: Callable[[], Outcome] | None = None
    outcome: Outcome | None = None

    def wind_up(self) -> Outcome:
        return self.outcome or (self.finish() if self.finish else Outcome.UNTOUCHED)


# Whoever follows a run puts a `Progress` here, under the `id` of the last array that the run is given.
followed: dict[int, Progress] = {}


def write_back(arrays: Sequence[Array], updates: Sequence[tuple[Array, Array]]) -> None:
    """Ends a run on `arrays` that has computed its updates aside: copies the second of each pair into the first."""

    def finish() -> Outcome:
        for target, value in updates:
            target[...] = value
        return Outcome.WRITTEN

    progress = followed.get(id(arrays[-1])) or Progress()
    progress.finish = finish
    progress.outcome = finish()


# Gives an uninitialised, contiguous array of a shape and a dtype.
Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]


class Bound(Protocol):
    """An executable whose symbolic lengths have values. Threads may share one."""

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        """The graph's outputs, given its inputs that are not weights.

        The arrays must be C-contiguous and of the inputs' shapes and dtypes: nothing here checks. An output in
        `Graph.updates` is its input's own array, written in place, which must overlap no other. Every other output is
        a new array. A run that writes reports its `Progress`.
        """


class Executable(Protocol):
    def bind(self, symbols: Mapping[str, int], allocate: Allocator | None = None) -> Bound:
        """Raises `ValueError` if the lengths break one of the graph's requirements. Slow enough to be worth keeping.

        `allocate` makes the arrays that a run returns.
        """

    def with_weights(self, weights: Sequence[Buffer]) -> "Executable":
        """The same code with other weights of the same types."""
