"""What the frontend runs: a graph that has its weights, whether compiled or interpreted."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from brograph.ir.buffer import Buffer
from brograph.ir.node import Array


class PartialUpdate(Exception):
    """A run failed after it may have begun to write its updated inputs. The failure is this one's `__cause__`."""


class Interrupted(Exception):
    """A run was interrupted by this one's `__cause__`, and has written all its updated inputs all the same."""


class Bound(Protocol):
    """An executable whose symbolic lengths have values. Threads may share one."""

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        """The graph's outputs, given its inputs that are not weights.

        The arrays must be C-contiguous and of the inputs' shapes and dtypes: nothing here checks. An output in
        `Graph.updates` is its input's own array, written in place, which must overlap no other. Every other output is
        a new array.
        """


class Executable(Protocol):
    def bind(self, symbols: Mapping[str, int]) -> Bound:
        """Raises `ValueError` if the lengths break one of the graph's requirements. Slow enough to be worth keeping."""

    def with_weights(self, weights: Sequence[Buffer]) -> "Executable":
        """The same code with other weights of the same types."""
