"""The gradient rules of `scan` and `cond`. Each is another node of its kind, which computes the body's values again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from brograph.ir import autodiff, build, cotangents, dtypes
from brograph.ir.bodies import replay
from brograph.ir.graph import Graph
from brograph.ir.lengths import estimate
from brograph.ir.node import PRIMITIVES, Backward, Gradients, Node, full
from brograph.ir.primitives.products import matmul
from brograph.ir.sliding import merge_axes

# A product is kept for every step only if it is at most this many times as large as the rows that are kept anyway.
_MAX_GROWTH = 8


class _Postponed(NamedTuple):
    """A sum over the steps of `views(left.T @ right)`, as one product of the stacks at those places of the results."""

    left: int
    right: int
    views: list[Node]

    def total(self, results: Sequence[Node]) -> Node:
        left, right = (merge_axes(results[place], 0) for place in (self.left, self.right))
        total = matmul(build.transpose(left), right)
        for view in reversed(self.views):
            total = view.primitive.make((total,), view.attributes)
        return total


def _postponed(share: Node, results: list[Node], carries: int) -> _Postponed | None:
    """Adds the two sides to `results` if `share` is a product of few rows, such as a recurrent weight's gradient.

    Adding that to a total would pass over the whole weight at each step, for little arithmetic.
    """
    views = []
    while share.name in ("reshape", "permute"):
        views.append(share)
        share = share.operands[0]
    if share.name != "matmul" or share.ndim != 2:
        return None
    left, right = share.operands
    if estimate(left.size + right.size) >= estimate(share.size):
        return None
    places = []
    for side in (
        left.operands[0] if left.name == "permute" and left.attributes.axes == (1, 0) else build.transpose(left),
        right,
    ):
        if side not in results[carries:]:
            results.append(side)
        places.append(results.index(side, carries))
    return _Postponed(places[0], places[1], views)


def worth_keeping(graph: Graph, captured: int) -> list[Node]:
    """A body's products with a fixed matrix, which would cost more to compute again on the way back than to stack."""
    fixed = set(graph.inputs[len(graph.inputs) - captured :])
    products = []
    for node in () if graph.definers else graph.nodes:
        if node.name in ("reshape", "permute", "convert") and node.operands[0] in fixed:
            fixed.add(node)
        elif node.name == "matmul" and node.operands[1] in fixed and node.operands[0] not in fixed:
            products.append(node)
    small = [node for node in products if estimate(node.size) <= _MAX_GROWTH * estimate(node.operands[0].size)]
    # The sum that a product is only a term of takes no more room, and spares the other term.
    terms = {node for node in small if [user.name for user in graph.users[node]] == ["add"]}
    return list(dict.fromkeys(graph.users[node][0] if node in terms else node for node in small))


def _is_product(node: Node) -> bool:
    return any(each.name == "matmul" for each in (node.operands if node.name == "add" else [node]))


def _with_products_given(graph: Graph, scan: Node, stacked: range) -> tuple[Graph, list[Node]]:
    """A body with a further input for each product among the `stacked` outputs, and the scan's stacks of those."""
    places = {graph.outputs[each]: each for each in stacked if _is_product(graph.outputs[each])}
    inputs = {
        node: PRIMITIVES["input"](name=f"product{n}", shape=node.shape, dtype=node.dtype) for node, n in places.items()
    }

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        value = node.with_operands(tuple(new[operand] for operand in node.operands))
        return PRIMITIVES["straight_through"](value, inputs[node]) if node in inputs else value

    stacks = [PRIMITIVES["result"](scan, position=place) for place in places.values()]
    return replace(graph.rebuilt(rule), inputs=(*graph.inputs, *inputs.values())), stacks


def of_scan(step: Backward, make_scan: Callable[..., list[Node]]) -> Gradients:
    """A scan the other way, over the carries that each step began with. It also adds up the captured values' shares."""
    body, carries, scanned, length, reverse, results = step.attributes
    operands, first_captured = step.operands, carries + scanned
    # An output for each of the scan's results.
    graph = replace(body.graph, outputs=body.graph.outputs + body.graph.inputs[:carries])
    active = _active_inputs(graph, carries, step)
    carried = [position for position in active if position < carries]
    summed = [position for position in active if position >= first_captured]
    stacked = [position for position in active if carries <= position < first_captured]
    given = {position: each for position, each in enumerate(step.cotangents) if each and position >= carries}

    saved = [PRIMITIVES["result"](step.result, position=each) for each in range(len(body.graph.outputs), len(results))]
    stacks = [*saved, *operands[carries:first_captured]]
    # What a step computes can be stacked only if its shape is the same at every step.
    is_even = not graph.definers
    graph, products = _with_products_given(graph, step.result, range(carries, len(body.graph.outputs)))
    postponed: dict[int, _Postponed] = {}

    def back(state: list[Node], rows: list[Node]) -> list[Node]:
        incoming = dict(zip(carried, state, strict=False)) | dict(zip(given, rows[first_captured:], strict=False))
        inputs = [*rows[:first_captured], *operands[first_captured:], *rows[first_captured + len(given) :]]
        found = _pulled_back(graph, inputs, active, incoming)
        totals = [
            cotangents.add_up([total, build.widen(found[position])])
            for position, total in zip(summed, state[len(carried) :], strict=True)
        ]
        results = [*(found[position] for position in carried), *totals, *(found[position] for position in stacked)]
        for position in summed:
            if is_even and (later := _postponed(found[position], results, len(state))):
                postponed[position] = later
        return results

    initial = [step.cotangents[position] or build.full_like(operands[position], 0) for position in carried]
    initial += [full(0, operands[position].shape, dtypes.computed_in(operands[position].dtype)) for position in summed]
    outputs = make_scan(back, initial, [*stacks, *given.values(), *products], length, not reverse)
    found = dict(zip(carried + summed + stacked, outputs, strict=False))
    # The totals that these replace are then dead carries.
    found |= {position: later.total(outputs) for position, later in postponed.items()}
    return [build.convert(found[n], operand.dtype) if n in found else None for n, operand in enumerate(operands)]


def of_cond(step: Backward, make_cond: Callable[..., list[Node]]) -> Gradients:
    condition, *captured = step.operands
    # Both branches may capture one value, which then needs only one result.
    wanted = list(dict.fromkeys(node for node, is_wanted in zip(captured, step.wanted[1:], strict=True) if is_wanted))
    given = {position: each for position, each in enumerate(step.cotangents) if each}

    def back(graph: Graph, operands: Sequence[Node]) -> list[Node]:
        positions = [position for position, node in enumerate(operands) if node in wanted]
        terms: dict[Node, list[Node]] = {node: [] for node in wanted}
        for position, gradient in _pulled_back(graph, operands, positions, given).items():
            terms[operands[position]].append(gradient)
        return [cotangents.add_up(each) if each else build.full_like(node, 0) for node, each in terms.items()]

    first, second = step.attributes.chosen.graph, step.attributes.otherwise.graph
    count = len(first.inputs)
    outputs = make_cond(condition, lambda: back(first, captured[:count]), lambda: back(second, captured[count:]))
    found = dict(zip(wanted, outputs, strict=True))
    return [None, *(found.pop(node, None) for node in captured)]


def _pulled_back(
    graph: Graph, operands: Sequence[Node], positions: Collection[int], given: Mapping[int, Node]
) -> dict[int, Node]:
    """The cotangents of the operands at `positions`, from those `given` for some of the outputs."""
    variables = {position: autodiff.variable(operands[position]) for position in positions}
    outputs = replay(graph, [variables.get(position, node) for position, node in enumerate(operands)])
    chosen = list(variables.values())
    pullback = autodiff.Pullback([outputs[position] for position in given], chosen, fixed=operands)
    # A branch spells a length in its own way.
    shaped = [build.reshape(cotangent, outputs[position].shape) for position, cotangent in given.items()]
    return dict(zip(variables, autodiff.or_zeros(pullback(shaped), chosen), strict=True))


def _active_inputs(graph: Graph, carries: int, step: Backward) -> list[int]:
    """The inputs that both depend on a wanted operand and lead to a cotangent, over any number of steps.

    Zeros for the other carries would cost time, and would turn into NaN where a derivative is infinite.
    """
    floats = {node: position for position, node in enumerate(graph.inputs) if node.dtype in dtypes.INEXACT}
    sources = [
        {floats[node] for node in autodiff.differentiable_ancestors([output], ()) if node in floats}
        for output in graph.outputs
    ]
    varying = {position for position, is_wanted in enumerate(step.wanted) if is_wanted}
    useful = {position for position in range(carries) if step.cotangents[position]}
    useful.update(*(sources[position] for position, each in enumerate(step.cotangents) if each))
    for _ in range(carries):
        varying.update([position for position in range(carries) if sources[position] & varying])
        useful.update(*(sources[position] for position in useful if position < carries))
    return sorted(varying & useful & set(floats.values()))
