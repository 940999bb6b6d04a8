"""Loops and branches, and lengths that are read from data.

Of the first, only `loop` is ever run: `scan` and `cond` have gradients, and then turn into loops.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from brograph.ir import build, control_batching, control_gradients, control_tangents, dtypes, interpret, scopes
from brograph.ir.bodies import Body, Type, enclose, mentioned, replay, substituted, types_of
from brograph.ir.dtypes import DType
from brograph.ir.graph import defined_by
from brograph.ir.lengths import Length, Shape, Sym, as_atom, symbol, symbols_of
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Primitive, WeightUse, full, stretch
from brograph.ir.primitives import leaves, updates, views
from brograph.ir.primitives.custom import results_of
from brograph.ir.primitives.rules import expect

FLAG: Type = ((), dtypes.bool_)
COUNT: Type = ((), dtypes.int64)


class Measure(NamedTuple):
    """Gives one symbolic length the value of a 0-d `int64`, or 0 if that is negative."""

    defines: tuple[Sym, ...]


class Loop(NamedTuple):
    """`while carries[-1]: carries = body(*carries, *captured)`. The results are the last carries.

    A length that it `defines` is that of an axis of the carries as they are now, and afterwards as they are at the end.
    """

    body: Body
    results: tuple[tuple[Shape, DType], ...]
    defines: tuple[Sym, ...] = ()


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
    """The operands are the condition, what the first branch captures, and what the second does.

    It `defines` the lengths in which the branches' results differ.
    """

    chosen: Body
    otherwise: Body
    results: tuple[tuple[Shape, DType], ...]
    defines: tuple[Sym, ...] = ()


def make_loop(
    step: Callable[[list[Node]], Sequence[Node]],
    initial: Sequence[Node],
    types: Sequence[Type] | None = None,
    defines: Sequence[Sym] = (),
) -> list[Node]:
    """Carries that change their shapes have the `types`, with one of `defines` for each axis that changes."""
    return results_of(_noted(_loop_node(step, initial, types, defines)))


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
    given = body.graph.outputs
    # Unless a gradient reads them, the `carries` pass takes these out again.
    if kept := [
        node for node in control_gradients.worth_keeping(body.graph, len(captured)) if node not in given[count:]
    ]:
        body = Body(replace(body.graph, outputs=(*given, *kept)))
    attributes = Scan(body, count, len(scanned), length, reverse, _scan_results(body, count, length))
    return results_of(scan.make((*initial, *scanned, *captured), attributes))[: len(given)]


def make_cond(
    condition: Node, chosen: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]
) -> list[Node]:
    """The branches give results of the same ranks and dtypes. Outside any trace their shapes must be equal too."""
    first, first_captured = enclose(lambda _: chosen(), (), may_not_run=True)
    second, second_captured = enclose(lambda _: otherwise(), (), may_not_run=True)
    scope = scopes.current()
    symbols: dict[tuple[Length, Length], Sym] = {}

    def either(pair: tuple[Length, Length]) -> Length:
        if pair[0] == pair[1] or scope is None:
            return pair[0]
        return symbols[pair] if pair in symbols else symbols.setdefault(pair, scope.new_symbol())

    pairs = zip(first.graph.outputs, second.graph.outputs, strict=True)
    results = tuple((tuple(map(either, zip(a.shape, b.shape, strict=True))), a.dtype) for a, b in pairs)
    attributes = Cond(first, second, results, tuple(symbols.values()))
    return results_of(_noted(cond.make((condition, *first_captured, *second_captured), attributes)))


def make_length(count: Node) -> Sym:
    """The symbolic length that is the 0-d `count`, or 0 if that is negative."""
    scope = scopes.current()
    assert scope is not None, "only a function or a body can define lengths"
    length: Sym = _noted(measure(count, defines=(scope.new_symbol(),))).attributes.defines[0]
    return length


def lengths_in(attributes: Loop | Cond, shapes: Iterable[Shape]) -> dict[str, Any]:
    """The value of each length that a loop or branch defines, if its results have these shapes."""
    pairs = (
        pair
        for (own, _), shape in zip(attributes.results, shapes, strict=False)
        for pair in zip(own, shape, strict=False)
    )
    return {name: value for own, value in pairs if own in attributes.defines for name in symbols_of(own)}


def _noted(node: Node) -> Node:
    if node.attributes.defines and (scope := scopes.current()):
        scope.definers.append(node)
    return node


def _loop_node(
    step: Callable[[list[Node]], Sequence[Node]],
    initial: Sequence[Node],
    types: Sequence[Type] | None = None,
    defines: Sequence[Sym] = (),
    is_branch: bool = False,
) -> Node:
    results = tuple(types or types_of(initial))
    body, captured = enclose(step, results, may_not_run=is_branch or bool(defines))
    return loop(*initial, *captured, body=body, results=results, defines=tuple(defines))


def _rows(stacks: Sequence[Node]) -> tuple[Type, ...]:
    return tuple((stack.shape[1:], stack.dtype) for stack in stacks)


def _scan_results(body: Body, carries: int, length: Length) -> tuple[Type, ...]:
    outputs = types_of(body.graph.outputs)
    return (*outputs[:carries], *(((length, *shape), dtype) for shape, dtype in outputs[carries:] + outputs[:carries]))


def _are_names(defines: Sequence[Sym]) -> bool:
    return all((atom := as_atom(each)) is not None and atom.kind == "symbol" for each in defines)


def _are_results(attributes: Loop | Cond, nodes: Sequence[Node]) -> bool:
    """Whether `nodes` have the types of the results, for some values of the lengths that it defines."""
    values = lengths_in(attributes, (node.shape for node in nodes))
    is_defined = _are_names(attributes.defines) and len(values) == len(attributes.defines)
    return is_defined and types_of(nodes) == (substituted(attributes.results, values) if values else attributes.results)


def _measure_type(attributes: Measure, count: Node) -> Type:
    expect(types_of([count]) == (COUNT,), "measure", "needs a 0-d int64", count)
    expect(len(attributes.defines) == 1 and _are_names(attributes.defines), "measure", "defines one name", count)
    return COUNT


def _loop_type(attributes: Loop, *operands: Node) -> Type:
    graph, results = attributes.body.graph, attributes.results
    takes = (*results, *types_of(operands[len(results) :])) == types_of(graph.inputs)
    expect(takes, "loop", "the body must take the operands", *operands)
    keeps_types = _are_results(attributes, operands[: len(results)]) and _are_results(attributes, graph.outputs)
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
    fits &= mentioned(results).isdisjoint(name for node in body.graph.definers for name in defined_by(node))
    expect(fits, "scan", "the body must give the carries and the rows of the results", *body.graph.outputs)
    return FLAG


def _cond_type(attributes: Cond, *operands: Node) -> Type:
    first, second = attributes.chosen.graph, attributes.otherwise.graph
    takes = types_of(operands) == (FLAG, *types_of(first.inputs + second.inputs))
    expect(takes, "cond", "needs a 0-d bool, and then what the branches take", *operands)
    gives = _are_results(attributes, first.outputs) and _are_results(attributes, second.outputs)
    expect(gives, "cond", "both branches must give the results", *first.outputs, *second.outputs)
    return FLAG


def _run_loop(attributes: Loop, *operands: Array, symbols: Mapping[str, int]) -> tuple[Array, ...]:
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
        now = {**symbols, **lengths_in(attributes, (each.shape for each in carries))}
        values = interpret.run_prepared(graph, [*carries, *captured], now)
        carries = values[:count]
        for (position, node), places, row in zip(filled.items(), values[count::2], values[count + 1 :: 2], strict=True):
            carries[position] = updates.scatter_into(node.attributes, stacks[position], places, row)
    return tuple(carries)


def _scan_as_loop(attributes: Scan, *operands: Node) -> Node:
    """The loop's first results are those of the scan. After them come the number of the row, and the flag."""
    body, carries, scanned, length, reverse, results = attributes
    stacks, captured = operands[carries:][:scanned], operands[carries + scanned :]
    count = full(length, (), dtypes.int64)

    def step(given: list[Node]) -> list[Node]:
        *values, number, _ = given

        def places(stack: Node) -> Node:
            return stretch(number, (1, *stack.shape[1:]))

        rows = [build.reshape(views.gather(stack, places(stack), axis=0), stack.shape[1:]) for stack in stacks]
        outputs = replay(body.graph, [*values[:carries], *rows, *captured])
        filled = [
            updates.scatter(stack, places(stack), build.reshape(row, (1, *row.shape)), axis=0, combine="set")
            for stack, row in zip(values[carries:], outputs[carries:] + values[:carries], strict=True)
        ]
        following = number - 1 if reverse else number + 1
        goes_on = following >= 0 if reverse else following < length
        return [*outputs[:carries], *filled, following, full(False, *FLAG) if length == 1 else goes_on]

    first = full(length - 1 if reverse else 0, (), dtypes.int64)
    return _loop_node(step, [*operands[:carries], *_unwritten(results[carries:]), first, count > 0])


def _cond_as_loops(attributes: Cond, condition: Node, *captured: Node) -> Node:
    """Two loops, of which one runs once and the other not at all."""

    def once(branch: Body, operands: Sequence[Node], initial: Sequence[Node], names: Mapping[str, Length]) -> Node:
        def step(_: list[Node]) -> list[Node]:
            return [*replay(branch.graph, operands), full(False, *FLAG)]

        types, defines = substituted(((*attributes.results, FLAG), attributes.defines), names)
        return _loop_node(step, initial, types, defines, is_branch=True)

    count, own = len(attributes.chosen.graph.inputs), mentioned(attributes.defines)
    nothing = _unwritten(substituted(attributes.results, dict.fromkeys(own, 0)))
    between = {name: symbol(f"{name}_if") for name in own}
    first = once(attributes.chosen, captured[:count], [*nothing, condition], between)
    return once(attributes.otherwise, captured[count:], [*results_of(first)[:-1], ~condition], {})


def _unwritten(types: Sequence[Type]) -> list[Node]:
    return [leaves.empty(shape=shape, dtype=dtype) for shape, dtype in types]


def _no_loop_gradient(_: Backward) -> Gradients:
    raise TypeError(
        "cannot differentiate while_loop, whose number of steps is not known beforehand: use scan or jvp, or "
        "put stop_gradient around it"
    )


measure: Primitive = Primitive(
    "measure", Kind.EAGER, _measure_type, lambda _, count: count, Measure, group="measure", weights=WeightUse.WHOLE
)
loop: Primitive = Primitive(
    "loop",
    Kind.EAGER,
    _loop_type,
    _run_loop,
    Loop,
    gradient=_no_loop_gradient,
    tangent=lambda step: control_tangents.of_loop(step, make_loop),
    batch=lambda step: control_batching.of_loop(step, make_loop),
    group="loop",
    weights=WeightUse.WHOLE,
)
scan: Primitive = Primitive(
    "scan",
    Kind.COMPOSITE,
    _scan_type,
    None,
    Scan,
    decompose=_scan_as_loop,
    gradient=lambda step: control_gradients.of_scan(step, make_scan),
    tangent=lambda step: control_tangents.of_scan(step, make_scan),
    batch=lambda step: control_batching.of_scan(step, make_scan),
)
cond: Primitive = Primitive(
    "cond",
    Kind.COMPOSITE,
    _cond_type,
    None,
    Cond,
    decompose=_cond_as_loops,
    gradient=lambda step: control_gradients.of_cond(step, make_cond),
    tangent=lambda step: control_tangents.of_cond(step, make_cond),
    batch=lambda step: control_batching.of_cond(step, make_cond),
)
