"""Takes a graph through the passes and the lowering, and writes down the result as a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from brograph.codegen.kernels.joined import Joined
from brograph.codegen.lower import SteadySizes, kernel_for, lower
from brograph.codegen.target import Target
from brograph.codegen.units import Pointer, Unit
from brograph.ir import lengths
from brograph.ir.graph import Graph
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.passes.fold import Folded, composed
from brograph.ir.schedule.groups import Group
from brograph.ir.schedule.scheduler import Schedule, schedule
from brograph.ir.text import print_graph
from brograph.runtime.plan import EagerStep, Fold, Jump, KernelStep, Output, Place, Plan, Weight, looped


@dataclass
class Planned:
    plan: Plan
    # What defines each of the plan's symbols.
    units: dict[str, Unit]
    # Its order has a step for each of the plan's spans.
    schedule: Schedule
    # Where a stored node is kept.
    place: Callable[[Pointer], Place]


def make_plan(graph: Graph, target: Target, steady: SteadySizes | None = None) -> Planned:
    """With `steady`, a size that it has seen change stays an argument. Otherwise every static size is a constant."""
    decided = schedule(graph)
    order, graph = decided.order, decided.order.graph
    arrays = {node: n for n, node in enumerate(node for node in graph.inputs if not node.attributes.weight)}
    weights = [node for node in graph.inputs if node.attributes.weight]
    planner = _Planner(target, steady, len(weights) - len(decided.folded), decided.folded)
    outside = {order.owner(node): Place("output", number) for number, node in enumerate(order.outputs)}
    outside |= {node: Place("input", number) for node, number in arrays.items()}
    scope = _Scope(planner, decided, outside, {node: number for number, node in enumerate(weights)})
    with lengths.typically(decided.fusion.graph.typical):
        spans = [scope.steps_for(step) for step in order.steps]
    writes = [any(order.owner(node) in arrays for group in step for node in group.writes) for step in order.steps]
    plan = Plan(
        steps=tuple(step for span in spans for step in span),
        symbols=tuple(planner.symbols.values()),
        input_count=len(arrays),
        outputs=tuple(
            Output(node.shape, node.dtype, arrays.get(order.owner(stored)))
            for node, stored in zip(graph.outputs, order.outputs, strict=True)
        ),
        weights=tuple(planner.weights),
        folds=tuple(Fold(print_graph(each.graph), each.sources) for each in planner.folded),
        slots=tuple(planner.slots),
        requirements=graph.requirements,
        first_write=sum(map(len, spans[: [*writes, True].index(True)])),
        extras=tuple(sorted({extra for unit in planner.symbols for extra in unit.extras(target)})),
    )
    return Planned(plan, {symbol: unit for unit, symbol in planner.symbols.items()}, decided, scope.place)


class _Planner:
    """What the outermost graph and the bodies of its loops share. `given` counts the weights that are not folded."""

    def __init__(self, target: Target, steady: SteadySizes | None, given: int, folded: list[Folded]) -> None:
        self.target, self.steady, self.given, self.folded = target, steady, given, list(folded)
        self.weights: dict[Weight, int] = {}
        self.symbols: dict[Unit, str] = {}
        self.slots: list[tuple[Length, ...]] = []

    def symbol(self, unit: Unit) -> str:
        if unit not in self.symbols:
            self.symbols[unit] = unit.symbol
            for callee in unit.callees():
                self.symbol(callee)
        return self.symbols[unit]

    def add_fold(self, graph: Graph, sources: list[int]) -> int:
        """The number of the weight that `graph` computes from others."""
        self.folded.append(composed(graph, [n if n < self.given else self.folded[n - self.given] for n in sources]))
        return self.given + len(self.folded) - 1


class _Scope:
    """Makes the steps of one graph. `outside` places its inputs and outputs, and `sources` numbers its weights."""

    def __init__(
        self, planner: _Planner, decided: Schedule, outside: dict[Node, Place], sources: dict[Node, int]
    ) -> None:
        self.planner, self.schedule, self.order = planner, decided, decided.order
        self.outside, self.sources = outside, sources
        self.first_slot = len(planner.slots)
        planner.slots += map(tuple, decided.arena.slots)

    def steps_for(self, groups: list[Group]) -> Sequence[KernelStep | Jump | EagerStep]:
        return [self._eager(groups[0])] if groups[0].kind == "eager" else self._native(groups)

    def place(self, pointer: Pointer) -> Place:
        owner, offset = self.order.owner(pointer.node), pointer.offset * pointer.node.dtype.itemsize
        if owner in self.sources:
            weight, weights = Weight(self.sources[owner], pointer.layout), self.planner.weights
            return Place("weight", weights.setdefault(weight, len(weights)), offset)
        if owner in self.outside:
            return self.outside[owner]._replace(offset=offset)
        return Place("slot", self.first_slot + self.schedule.arena.slot_of[owner], offset)

    def _native(self, groups: list[Group]) -> list[KernelStep | Jump]:
        return self._loop(groups[0].roots[0]) if groups[0].kind == "loop" else [self._kernel(groups)]

    def _loop(self, loop: Node) -> list[KernelStep | Jump]:
        body = self.schedule.bodies[loop]
        inputs = body.order.graph.inputs
        pairs = list(zip(inputs, loop.operands, strict=False))
        outside = {node: self.place(Pointer(without_reshapes(x))) for node, x in pairs if not node.attributes.weight}
        sources = {node: self.sources[operand] for node, operand in pairs if node.attributes.weight}
        captured = list(sources.values())
        for node, fold in zip(inputs[len(pairs) :], body.folded, strict=True):
            sources[node] = self.planner.add_fold(fold.graph, [captured[source] for source in fold.sources])
        scope = _Scope(self.planner, body, outside, sources)
        flag = outside[inputs[len(loop.attributes.results) - 1]]
        return looped(flag, [step for groups in body.order.steps for step in scope._native(groups)])

    def _kernel(self, groups: list[Group]) -> KernelStep:
        launches = [lower(group, self.planner.target) for group in groups]
        kernels = tuple(kernel_for(launch, self.planner.steady) for launch in launches)
        arguments = [argument for launch in launches for argument in launch.arguments.values()]
        unit: Unit = kernels[0]
        if len(launches) > 1:
            take_turns = len({launch.tasks for launch in launches}) == 1
            unit = Joined(kernels, tuple(len(launch.checks) for launch in launches), take_turns)
            arguments[:0] = [launch.tasks for launch in launches]
        scratch_bytes: Length = 0
        for launch in launches:
            scratch_bytes = lengths.maximum(scratch_bytes, launch.scratch_bytes)
        return KernelStep(
            self.planner.symbol(unit),
            lengths.total(launch.tasks for launch in launches),
            scratch_bytes,
            launches[0].flush_subnormals,
            tuple(self.place(each) if isinstance(each, Pointer) else each for each in arguments),
            tuple(check for launch in launches for check in launch.checks),
        )

    def _eager(self, group: Group) -> EagerStep:
        call = group.roots[0]
        places = {node.attributes.position: self.place(Pointer(node)) for node in group.writes}
        return EagerStep(
            call.attributes,
            tuple((self.place(Pointer(without_reshapes(node))), node.shape, node.dtype) for node in call.operands),
            tuple(map(places.get, range(len(call.attributes.results)))),
        )
