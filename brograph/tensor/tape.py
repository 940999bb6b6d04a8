"""What has to be noted while a function that is being differentiated runs.

The function builds ordinary nodes, so it may read values, branch on them and assign states. Only realizing would cut
the graph that its gradient follows, so a tape keeps the definitions of the nodes that are realized while it is open.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from brograph.ir.autodiff import definition_of, differentiable_ancestors
from brograph.ir.node import Node
from brograph.tensor.capture import nodes_lock
from brograph.tensor.stack import Transform, inside, transforms


class Tape(Transform):
    is_trace = False

    def __init__(self, variables: Sequence[Node], stand_ins: dict[Hashable, Node]) -> None:
        self.variables = variables
        # The variable that each differentiated state reads as, until the function assigns it.
        self.stand_ins = stand_ins
        self.realized: dict[Node, Node] = {}

    def read(self, state: Hashable) -> Node | None:
        return self.stand_ins.get(state)


# Those of all threads, because any thread may realize a node.
_everywhere: set[Tape] = set()


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    with nodes_lock:
        _everywhere.add(tape)
    try:
        with inside(tape, *transforms()):
            yield
    finally:
        with nodes_lock:
            _everywhere.remove(tape)


def open_tapes() -> Sequence[Tape]:
    """Those of this context, outermost first."""
    stack = transforms()
    return [each for each in reversed(stack) if isinstance(each, Tape)] if stack else ()


def note_realized(node: Node) -> None:
    """To be called under `nodes_lock`, before `node` becomes a constant."""
    for tape in _everywhere:
        tape.realized[node] = definition_of(node)


def sources_of(values: Sequence[Node], inputs: Sequence[Node] = ()) -> list[Node]:
    """The variables and placeholders that a gradient of `values` could reach other than through `inputs`."""
    tapes = open_tapes()
    variables = {variable for tape in tapes for variable in tape.variables}
    with nodes_lock:
        reached = differentiable_ancestors(values, {*inputs, *variables}, tapes[0].realized if tapes else {})
    return [node for node in reached if node in variables or node.name == "input"]


def require_no_variables(outputs: Sequence[Node]) -> None:
    """A traced graph holds what it captures as constants, which would lose their gradients."""
    if open_tapes() and any(node.name != "input" for node in sources_of(outputs)):
        raise TypeError("compile: the function captures a value that is being differentiated: pass it as an argument")


def note_assigned(state: Hashable) -> None:
    """A tape around a loop or branch hears of it when that is complete, since the body may be traced again."""
    for tape in transforms():
        if not isinstance(tape, Tape):
            break
        tape.stand_ins.pop(state, None)
