"""Loops and branches. Only `loop` is ever run: `scan` and `cond` have gradients, and then turn into loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from brograph.ir import build, control_gradients, dtypes, interpret
from brograph.ir.bodies import Body, Type, enclose, replay, types_of
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Primitive, WeightUse, full, stretch
from brograph.ir.primitives import leaves, updates, views
from brograph.ir.primitives.custom import result
from brograph.ir.primitives.rules import expect

FLAG: Type = ((), dtypes.bool_)


class Loop(NamedTuple):
    """`while carries[-1]: carries = body(*carries, *captured)`. The results are the last carries."""

    body: Body
    results: tuple[tuple[Shape, DType], ...]


class Scan(NamedTuple):
    """The operands are so many carries, so many tensors that the body reads a row at a time, and the captured values.

    The body gives the new carries and then rows. The results are the last carries, those rows stacked, and for the
    gradient the stacked carries that each step began with.
    """

    body: Body
    carries: int
    scanned: int
    length: Length
    reverse: bool
    results: tuple[tuple[Shape, DType], ...]


class Cond(NamedTuple):
    """The operands are the condition, what the first branch captures, and what the second does."""

    chosen: Body
    otherwise: Body
    results: tuple[tuple[Shape, DType], ...]


def make_loop(step: Callable[[list[Node]], Sequence[Node]], initial: Sequence[Node]) -> list[Node]:
    return _results(_loop_node(step, initial))


def make_scan(
    step: Callable[[list[Node], list[Node]], Sequence[Node]],
    initial: Sequence[Node],
    scanned: Sequence[Node],
    length: Length,
    reverse: bool,
) -> list[Node]:
    """`step(carries, rows)` gives the new carries and then rows. Returns the last carries and those rows stacked."""
    count = len(initial)
    body, captured = enclose(lambda given: step(given[:count], given[count:]), (*types_of(initial), *_rows(scanned)))
    attributes = Scan(body, count, len(scanned), length, reverse, _scan_results(body, count, length))
    return _results(scan.make((*initial, *scanned, *captured), attributes))[: len(body.graph.outputs)]


def make_cond(
    condition: Node, chosen: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]
) -> list[Node]:
    first, first_captured = enclose(lambda _: chosen(), ())
    second, second_captured = enclose(lambda _: otherwise(), ())
    attributes = Cond(first, second, types_of(first.graph.outputs))
    return _results(cond.make((condition, *first_captured, *second_captured), attributes))


def _loop_node(step: Callable[[list[Node]], Sequence[Node]], initial: Sequence[Node]) -> Node:
    body, captured = enclose(step, types_of(initial))
    return loop(*initial, *captured, body=body, results=types_of(initial))


def _results(several: Node) -> list[Node]:
    return [result(several, position=position) for position in range(len(several.attributes.results))]


def _rows(stacks: Sequence[Node]) -> tuple[Type, ...]:
    return tuple((stack.shape[1:], stack.dtype) for stack in stacks)


def _scan_results(body: Body, carries: int, length: Length) -> tuple[Type, ...]:
    outputs = types_of(body.graph.outputs)
    return (*outputs[:carries], *(((length, *shape), dtype) for shape, dtype in outputs[carries:] + outputs[:carries]))


def _loop_type(attributes: Loop, *operands: Node) -> Type:
    graph, results = attributes.body.graph, attributes.results
    expect(types_of(operands) == types_of(graph.inputs), "loop", "the body must take the operands", *operands)
    keeps_types = types_of(operands[: len(results)]) == types_of(graph.outputs) == results
    expect(keeps_types, "loop", "the carries must keep their types, which are those of the results", *graph.outputs)
    expect(results[-1:] == (FLAG,), "loop", "the last carry must be a 0-d bool", *graph.outputs)
    return FLAG


def _scan_type(attributes: Scan, *operands: Node) -> Type:
    body, carries, scanned, length, _, results = attributes
    expect(0 <= carries <= carries + scanned <= len(operands), "scan", "has too few operands", *operands)
    initial, stacks, captured = operands[:carries], operands[carries:][:scanned], operands[carries + scanned :]
    expect(all(stack.shape[:1] == (length,) for stack in stacks), "scan", f"needs {length} rows", *stacks)
    given = (*types_of(initial), *_rows(stacks), *types_of(captured))
    expect(given == types_of(body.graph.inputs), "scan", "the body must take the operands", *operands)
    fits = types_of(initial) == types_of(body.graph.outputs[:carries]) and results == _scan_results(
        body, carries, length
    )
    expect(fits, "scan", "the body must give the carries and the rows of the results", *body.graph.outputs)
    return FLAG


def _cond_type(attributes: Cond, *operands: Node) -> Type:
    first, second = attributes.chosen.graph, attributes.otherwise.graph
    takes = types_of(operands) == (FLAG, *types_of(first.inputs + second.inputs))
    expect(takes, "cond", "needs a 0-d bool, and then what the branches take", *operands)
    gives = types_of(first.outputs) == types_of(second.outputs) == attributes.results
    expect(gives, "cond", "both branches must give the results", *first.outputs, *second.outputs)
    return FLAG


def _run_loop(attributes: Loop, *operands: Array) -> tuple[Array, ...]:
    graph = interpret.prepared(attributes.body.graph)
    count = len(graph.outputs)
    carries, captured = list(operands[:count]), operands[count:]
    # A scan's rows are written in place, since a copy at each step would take quadratic time.
    filled = {
        position: node
        for position, (old, node) in enumerate(zip(graph.inputs, graph.outputs, strict=False))
        if node.name == "scatter" and node.attributes.combine == "set" and node.operands[0] is old
        if graph.users[old] == [node] and not graph.users[node] and graph.outputs.count(node) == 1
        if old not in graph.outputs
    }
    stacks = {position: carries[position].copy() for position in filled}
    outputs = [node.operands[0] if position in filled else node for position, node in enumerate(graph.outputs)]
    graph = replace(graph, outputs=(*outputs, *(each for node in filled.values() for each in node.operands[1:])))
    while carries[-1]:
        values = interpret.run_prepared(graph, [*carries, *captured], {})
        carries = values[:count]
        for (position, node), places, row in zip(filled.items(), values[count::2], values[count + 1 :: 2], strict=True):
            carries[position] = updates.scatter_into(node.attributes, stacks[position], places, row)
    return tuple(carries)


def _scan_as_loop(attributes: Scan, *operands: Node) -> Node:
    """The loop's first results are those of the scan. After them come the number of the row, and the flag."""
    body, carries, scanned, length, reverse, results = attributes
    stacks, captured = operands[carries:][:scanned], operands[carries + scanned :]
    count = full(length, (), dtypes.int64)
    graph, fixed = (body.graph, captured) if length == 1 else _with_transposes_given(body.graph, captured)

    def step(given: list[Node]) -> list[Node]:
        *values, number, _ = given

        def places(stack: Node) -> Node:
            return stretch(number, (1, *stack.shape[1:]))

        rows = [build.reshape(views.gather(stack, places(stack), axis=0), stack.shape[1:]) for stack in stacks]
        outputs = replay(graph, [*values[:carries], *rows, *fixed])
        filled = [
            updates.scatter(stack, places(stack), build.reshape(row, (1, *row.shape)), axis=0, combine="set")
            for stack, row in zip(values[carries:], outputs[carries:] + values[:carries], strict=True)
        ]
        following = number - 1 if reverse else number + 1
        return [*outputs[:carries], *filled, following, following >= 0 if reverse else following < length]

    first = full(length - 1 if reverse else 0, (), dtypes.int64)
    return _loop_node(step, [*operands[:carries], *_unwritten(results[carries:]), first, count > 0])


def _with_transposes_given(graph: Graph, captured: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """A body and its captured values, with a further one for each transposed matrix that a product has on its right.

    The product would otherwise transpose it at every step. Weights are left out, since they are packed beforehand.
    """
    pairs = zip(graph.inputs[len(graph.inputs) - len(captured) :], captured, strict=True)
    fixed = {inner: outer for inner, outer in pairs if not (outer.name == "input" and outer.attributes.weight)}
    inputs: list[Node] = []
    values = list(captured)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        if node.name in ("reshape", "permute") and node.operands[0] in fixed:
            fixed[node] = node.with_operands((fixed[node.operands[0]],))
        operands = [new[operand] for operand in node.operands]
        if node.name == "matmul" and (right := node.operands[1]).name == "permute" and right in fixed:
            values.append(fixed[right])
            inputs.append(leaves.input_(name=f"transposed{len(inputs)}", shape=right.shape, dtype=right.dtype))
            operands[1] = inputs[-1]
        return node.with_operands(tuple(operands))

    graph = graph.rebuilt(rule)
    return replace(graph, inputs=(*graph.inputs, *inputs)), values


def _cond_as_loops(attributes: Cond, condition: Node, *captured: Node) -> Node:
    """Two loops, of which one runs once and the other not at all."""

    def once(branch: Body, operands: Sequence[Node], values: Sequence[Node], runs: Node) -> Node:
        return _loop_node(lambda _: [*replay(branch.graph, operands), full(False, *FLAG)], [*values, runs])

    count = len(attributes.chosen.graph.inputs)
    first = once(attributes.chosen, captured[:count], _unwritten(attributes.results), condition)
    return once(attributes.otherwise, captured[count:], _results(first)[:-1], ~condition)


def _unwritten(types: Sequence[Type]) -> list[Node]:
    return [leaves.empty(shape=shape, dtype=dtype) for shape, dtype in types]


def _no_loop_gradient(_: Backward) -> Gradients:
    raise TypeError(
        "cannot differentiate while_loop, whose number of steps is not known beforehand: use scan, or put "
        "stop_gradient around it"
    )


loop: Primitive = Primitive(
    "loop", Kind.EAGER, _loop_type, _run_loop, Loop, gradient=_no_loop_gradient, group="loop", weights=WeightUse.WHOLE
)
scan: Primitive = Primitive(
    "scan",
    Kind.COMPOSITE,
    _scan_type,
    None,
    Scan,
    decompose=_scan_as_loop,
    gradient=lambda step: control_gradients.of_scan(step, make_scan),
)
cond: Primitive = Primitive(
    "cond",
    Kind.COMPOSITE,
    _cond_type,
    None,
    Cond,
    decompose=_cond_as_loops,
    gradient=lambda step: control_gradients.of_cond(step, make_cond),
)
