"""The batching rules of loops and branches. A carry gets the batch's axis only if some step would give it one."""

from collections.abc import Callable, Sequence
from functools import partial

from brograph.ir import build
from brograph.ir.batching import Value, mapped, values_of
from brograph.ir.bodies import Carries, replay
from brograph.ir.graph import Graph
from brograph.ir.lengths import Length
from brograph.ir.node import PRIMITIVES, Batch, Node, full


def _given(values: Sequence[Value], wanted: Sequence[bool], size: Length) -> list[Node]:
    return [each.batched(size) if is_wanted else each.node for each, is_wanted in zip(values, wanted, strict=True)]


def _swapped(value: Value) -> Node:
    """A scan's steps come before the examples."""
    return build.move_axis(value.node, 0, 1) if value.is_batched else value.node


def of_scan(step: Batch, make_scan: Callable[..., list[Node]]) -> list[Node]:
    body, count, scanned, length, reverse, _ = step.attributes
    values = values_of(step)
    initial, stacks, captured = values[:count], values[count : count + scanned], values[count + scanned :]
    batched = Carries(step.is_batched[:count])
    rows_out: list[Value] = []

    def one_step(carries: list[Node], rows: list[Node]) -> list[Node]:
        before = list(map(Value, carries, batched.marks))
        given = [*before, *(Value(row, stack.is_batched) for row, stack in zip(rows, stacks, strict=True)), *captured]
        outputs = mapped(partial(replay, body.graph), given, step.size)
        batched.widen([each.is_batched for each in outputs[:count]])
        # A gradient that was taken inside may read the carries that each step began with.
        rows_out[:] = [*outputs[count:], *before]
        return [*_given(outputs[:count], batched.marks, step.size), *(each.node for each in rows_out)]

    results = batched.settled(
        lambda: make_scan(
            one_step, _given(initial, batched.marks, step.size), list(map(_swapped, stacks)), length, reverse
        )
    )
    pairs = zip(results[count:], rows_out, strict=True)
    return [*results[:count], *(_swapped(Value(stack, row.is_batched)) for stack, row in pairs)]


def of_loop(step: Batch, make_loop: Callable[..., list[Node]]) -> list[Node]:
    graph, count = step.attributes.body.graph, len(step.attributes.results)
    values = values_of(step)
    initial, captured = values[:count], values[count:]
    batched = Carries(step.is_batched[:count])

    def together(carries: list[Node]) -> list[Node]:
        outputs = mapped(partial(replay, graph), [*map(Value, carries, batched.marks), *captured], step.size)
        batched.widen([each.is_batched for each in outputs])
        return _given(outputs, batched.marks, step.size)

    def while_any(carries: list[Node]) -> list[Node]:
        *old, _ = carries
        new = _for_some(graph, [*(Value(each, True) for each in old), *captured], old[-1])
        new = [_chosen(old[-1], *pair) for pair in zip(new, old, strict=True)]
        return [*new, _any(new[-1])]

    def attempt() -> list[Node]:
        if not batched.marks[-1]:
            return make_loop(together, _given(initial, batched.marks, step.size))
        first = [each.batched(step.size) for each in initial]
        return make_loop(while_any, [*first, _any(first[-1])])[:-1]

    return batched.settled(attempt)


def of_cond(step: Batch, make_cond: Callable[..., list[Node]]) -> list[Node]:
    condition, *captured = values_of(step)
    first, second = step.attributes.chosen.graph, step.attributes.otherwise.graph
    branches = (first, captured[: len(first.inputs)]), (second, captured[len(first.inputs) :])
    if condition.is_batched:
        flags = condition.node

        def nothing() -> list[Node]:
            return [full(0, (step.size, *shape), dtype) for shape, dtype in step.attributes.results]

        sides = (
            make_cond(_any(takes), partial(_for_some, graph, operands, takes), nothing)
            for (graph, operands), takes in zip(branches, (flags, ~flags), strict=True)
        )
        return [_chosen(flags, *pair) for pair in zip(*sides, strict=True)]
    batched = Carries([False] * len(first.outputs))

    def branch(graph: Graph, operands: Sequence[Value]) -> list[Node]:
        outputs = mapped(partial(replay, graph), operands, step.size)
        batched.widen([each.is_batched for each in outputs])
        return _given(outputs, batched.marks, step.size)

    return batched.settled(lambda: make_cond(condition.node, *(partial(branch, *each) for each in branches)))


def _any(flags: Node) -> Node:
    return build.reshape(build.reduce(flags, "maximum", [0]), ())


def _chosen(flags: Node, chosen: Node, otherwise: Node) -> Node:
    return build.where(build.reshape(flags, (flags.size, *(1,) * (chosen.ndim - 1))), chosen, otherwise)


def _for_some(graph: Graph, operands: Sequence[Value], takes: Node) -> list[Node]:
    """The outputs of the examples that `takes` marks, of which there is at least one.

    The others repeat the work of such a one. On their own values they might fail a check, never leave a loop, or put
    NaN into a gradient.
    """
    size = takes.size
    first = build.reduce(build.where(takes, build.positions(takes.shape, 0), size), "minimum", [0])

    def patched(x: Node) -> Node:
        stand_in = PRIMITIVES["gather"](x, build.broadcast(first, (1, *x.shape[1:])), axis=0)
        return _chosen(takes, x, PRIMITIVES["stop_gradient"](stand_in))

    given = [Value(patched(node), True) if is_batched else Value(node, False) for node, is_batched in operands]
    return [each.batched(size) for each in mapped(partial(replay, graph), given, size)]
