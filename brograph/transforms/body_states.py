"""Lets the body of a loop or a branch assign states, by passing them through it as further values."""

from collections.abc import Callable, Sequence

from brograph.ir.node import Node
from brograph.system.interrupts import handlers_outside
from brograph.tensor.stack import Transform, inside, transforms
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor


class RetraceError(Exception):
    """Tracing a body has shown something that changes what it must be given."""


class BodyStates(Transform):
    """The states that a body assigns come first among its values. It reads the others as they are outside it."""

    def __init__(self) -> None:
        # For each state that the body is known to assign, its value before the loop or branch.
        self.first: dict[State, Node] = {}
        self._latest: dict[State, Node] = {}

    def read(self, state: State) -> Node | None:
        return self._latest.get(state)

    def write(self, state: State, value: Node) -> None:
        self._latest[state] = value

    def step(self, values: Sequence[Node], body: Callable[[list[Node]], Sequence[Node]]) -> list[Node]:
        """Gives `body` the values after the states', and puts the states' new values before its results."""
        self._latest = dict(zip(self.first, values, strict=False))
        results = body(list(values[len(self.first) :]))
        latest, self._latest = self._latest, {}
        if found := [state for state in latest if state not in self.first]:
            self.first |= {state: state.value._node for state in found}
            raise RetraceError
        return [*latest.values(), *results]

    def traced(self, make: Callable[[list[Node]], list[Node]]) -> list[Node]:
        """The results after the states', of the loop or branch that `make` builds from the states' first values."""
        while True:
            self._latest = {}
            try:
                with handlers_outside(), inside(self, *transforms()):
                    results = make(list(self.first.values()))
                break
            except RetraceError:
                continue
        for state, result in zip(self.first, results, strict=False):
            state.value = Tensor(result)
        return results[len(self.first) :]
