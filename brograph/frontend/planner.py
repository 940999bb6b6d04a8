"""Takes a graph through the passes and the lowering, and writes down the result as a plan."""

from collections.abc import Callable
from dataclasses import dataclass

from brograph.codegen.kernels.joined import Joined
from brograph.codegen.lower import kernel_for, lower
from brograph.codegen.target import Target
from brograph.codegen.units import Pointer, Unit
from brograph.ir import lengths
from brograph.ir.graph import Graph
from brograph.ir.groups import Group
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length
from brograph.ir.passes.pipeline import Schedule, schedule
from brograph.ir.text import print_graph
from brograph.runtime.plan import EagerStep, Fold, KernelStep, Output, Place, Plan, Weight


@dataclass
class Planned:
    plan: Plan
    # What defines each of the plan's symbols.
    units: dict[str, Unit]
    # Step for step, its order has the groups that the plan runs.
    schedule: Schedule
    # Where a stored node is kept.
    place: Callable[[Pointer], Place]


def make_plan(graph: Graph, target: Target, specialise: bool) -> Planned:
    return _Planner(schedule(graph), target, specialise).run()


class _Planner:
    def __init__(self, decided: Schedule, target: Target, specialise: bool) -> None:
        self.schedule, self.order, self.target, self.specialise = decided, decided.order, target, specialise
        inputs = self.order.graph.inputs
        self.arrays = {node: n for n, node in enumerate(node for node in inputs if not node.attributes.weight)}
        self.sources = {node: n for n, node in enumerate(node for node in inputs if node.attributes.weight)}
        self.outputs = {self.order.owner(node): number for number, node in enumerate(self.order.outputs)}
        self.weights: dict[Weight, int] = {}
        self.symbols: dict[Unit, str] = {}

    def run(self) -> Planned:
        order, graph = self.order, self.order.graph
        steps = [self._eager(step[0]) if step[0].kind == "eager" else self._kernel(step) for step in order.steps]
        writes = [
            any(order.owner(node) in self.arrays for group in step for node in group.writes) for step in order.steps
        ]
        plan = Plan(
            steps=tuple(steps),
            symbols=tuple(self.symbols.values()),
            input_count=len(self.arrays),
            outputs=tuple(
                Output(node.shape, node.dtype, self.arrays.get(order.owner(stored)))
                for node, stored in zip(graph.outputs, order.outputs, strict=True)
            ),
            weights=tuple(self.weights),
            folds=tuple(Fold(print_graph(each.graph), each.sources) for each in self.schedule.folded),
            slots=tuple(map(tuple, self.schedule.arena.slots)),
            requirements=graph.requirements,
            first_write=[*writes, True].index(True),
        )
        return Planned(plan, {symbol: unit for unit, symbol in self.symbols.items()}, self.schedule, self._place)

    def _kernel(self, groups: list[Group]) -> KernelStep:
        launches = [lower(group, self.target) for group in groups]
        kernels = tuple(kernel_for(launch, self.specialise) for launch in launches)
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
            self._symbol(unit),
            lengths.total(launch.tasks for launch in launches),
            scratch_bytes,
            launches[0].flush_subnormals,
            tuple(self._place(each) if isinstance(each, Pointer) else each for each in arguments),
            tuple(check for launch in launches for check in launch.checks),
        )

    def _eager(self, group: Group) -> EagerStep:
        call = group.roots[0]
        places = {node.attributes.position: self._place(Pointer(node)) for node in group.writes}
        return EagerStep(
            call.attributes,
            tuple((self._place(Pointer(without_reshapes(node))), node.shape, node.dtype) for node in call.operands),
            tuple(map(places.get, range(len(call.attributes.results)))),
        )

    def _symbol(self, unit: Unit) -> str:
        if unit not in self.symbols:
            self.symbols[unit] = unit.symbol
            for callee in unit.callees():
                self._symbol(callee)
        return self.symbols[unit]

    def _place(self, pointer: Pointer) -> Place:
        owner, offset = self.order.owner(pointer.node), pointer.offset * pointer.node.dtype.itemsize
        if owner in self.arrays:
            return Place("input", self.arrays[owner], offset)
        if owner in self.sources:
            weight = Weight(self.sources[owner], pointer.layout)
            return Place("weight", self.weights.setdefault(weight, len(self.weights)), offset)
        if owner in self.outputs:
            return Place("output", self.outputs[owner], offset)
        return Place("slot", self.schedule.arena.slot_of[owner], offset)
