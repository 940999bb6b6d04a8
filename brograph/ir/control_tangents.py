"""The tangent rules of loops and branches. Each is another node of its kind, which computes the values again."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

from brograph.ir import autodiff, build
from brograph.ir.bodies import Carries, replay
from brograph.ir.graph import Graph
from brograph.ir.node import Forward, Gradients, Node
from brograph.ir.tangents import Pushforward


def pushed(graph: Graph, operands: Sequence[Node], tangents: Gradients) -> tuple[list[Node], list[Node | None]]:
    """The outputs of a body, and their tangents."""
    inputs = [autodiff.variable(x) if tangent else x for x, tangent in zip(operands, tangents, strict=True)]
    outputs = replay(graph, inputs)
    return outputs, Pushforward(outputs, list(compress(inputs, tangents)), operands)(list(filter(None, tangents)))


def _marked(tangents: Gradients, likes: Sequence[Node], marks: Sequence[object]) -> list[Node]:
    """A tangent for each marked value."""
    return autodiff.or_zeros(list(compress(tangents, marks)), list(compress(likes, marks)))


def _spread(tangents: Sequence[Node], marks: Sequence[object]) -> list[Node | None]:
    """The inverse of `_marked`."""
    remaining = iter(tangents)
    return [next(remaining) if mark else None for mark in marks]


def of_scan(step: Forward, make_scan: Callable[..., list[Node]]) -> Gradients:
    body, count, scanned, length, reverse, _ = step.attributes
    operands, tangents, end = step.operands, step.tangents, count + scanned
    varying = Carries(tangents[:count])
    row_tangents: list[Node | None] = []

    def one_step(carries: list[Node], rows: list[Node]) -> list[Node]:
        before = _spread(carries[count:], varying.marks)
        given = [*before, *_spread(rows[scanned:], tangents[count:end]), *tangents[end:]]
        outputs, found = pushed(body.graph, [*carries[:count], *rows[:scanned], *operands[end:]], given)
        varying.widen(found[:count])
        # A gradient that was taken inside may read the carries that each step began with.
        row_tangents[:] = [*found[count:], *before]
        return [*outputs[:count], *_marked(found, outputs, varying.marks), *filter(None, row_tangents)]

    def attempt() -> list[Node]:
        initial = [*operands[:count], *_marked(tangents, operands, varying.marks)]
        return make_scan(one_step, initial, [*operands[count:end], *filter(None, tangents[count:end])], length, reverse)

    results = varying.settled(attempt)
    return _spread(results[count:], [*varying.marks, *row_tangents])


def of_loop(step: Forward, make_loop: Callable[..., list[Node]]) -> Gradients:
    _require_fixed_lengths("while_loop", step)
    # The flag stays last.
    count = len(step.attributes.results) - 1
    operands, tangents = step.operands, step.tangents
    varying = Carries(tangents[:count])

    def one_step(carries: list[Node]) -> list[Node]:
        given = [*_spread(carries[count:-1], varying.marks), *tangents[count:]]
        outputs, found = pushed(
            step.attributes.body.graph, [*carries[:count], carries[-1], *operands[count + 1 :]], given
        )
        varying.widen(found[:count])
        return [*outputs[:count], *_marked(found, outputs, varying.marks), outputs[-1]]

    results = varying.settled(
        lambda: make_loop(one_step, [*operands[:count], *_marked(tangents, operands, varying.marks), operands[count]])
    )
    return [*_spread(results[count:-1], varying.marks), None]


def of_cond(step: Forward, make_cond: Callable[..., list[Node]]) -> Gradients:
    first, second = step.attributes.chosen.graph, step.attributes.otherwise.graph
    varying, middle = Carries([False] * len(first.outputs)), 1 + len(first.inputs)

    def branch(graph: Graph, part: slice) -> list[Node]:
        outputs, found = pushed(graph, step.operands[part], step.tangents[part])
        varying.widen(found)
        return _marked(found, outputs, varying.marks)

    branches = partial(branch, first, slice(1, middle)), partial(branch, second, slice(middle, None))
    found = _spread(varying.settled(lambda: make_cond(step.operands[0], *branches)), varying.marks)
    # Where the branches' lengths differ, the new node has its own names for them.
    return [
        each and build.reshape(each, shape) for each, (shape, _) in zip(found, step.attributes.results, strict=True)
    ]


def _require_fixed_lengths(op: str, step: Forward) -> None:
    if step.attributes.defines:
        raise TypeError(f"jvp: cannot differentiate a {op} whose carries change their lengths")
