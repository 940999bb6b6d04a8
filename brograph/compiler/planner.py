"""Takes a graph through the passes and the lowering, and writes down the result as a plan."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from brograph.codegen.kernels.blocking import is_at_most
from brograph.codegen.kernels.joined import Joined
from brograph.codegen.kernels.products.tiles import short_widths
from brograph.codegen.lower import SteadySizes, kernel_for, lower
from brograph.codegen.target import Target
from brograph.codegen.units import Pointer, Unit
from brograph.compiler.sizing import Cells, Sizer
from brograph.ir import build, lengths
from brograph.ir.bodies import is_sized_apart, resized_positions
from brograph.ir.buffer import Panels
from brograph.ir.graph import Graph, defined_by
from brograph.ir.indexing import strided_view, without_reshapes
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.passes.fold import Folded, composed, extracted
from brograph.ir.primitives.control import lengths_in
from brograph.ir.schedule.groups import Group
from brograph.ir.schedule.scheduler import Schedule, schedule
from brograph.ir.text import print_graph
from brograph.runtime.plan import HEAP_TOP, EagerStep, Fold, Jump, KernelStep, Output, Place, Plan, Sizing, Weight

_Step: TypeAlias = KernelStep | Sizer | Jump | EagerStep
# Joined loops over no more than this are one task, since handing one to another thread takes longer.
_TINY_ELEMENTS = 2**12


@dataclass
class Planned:
    plan: Plan
    # What defines each of the plan's symbols.
    units: dict[str, Unit]
    # Its order has a step for each of the plan's spans.
    schedule: Schedule
    # Where a stored node is kept at a step.
    place: Callable[[Pointer, int], Place]


def tuned_for(graph: Graph, target: Target) -> Graph:
    """The graph with what the passes must know of the target."""
    return replace(graph, short_widths=short_widths(target)) if graph.precision == "high" else graph


def make_plan(graph: Graph, target: Target, steady: SteadySizes | None = None) -> Planned:
    """With `steady`, a size that it has seen change stays an argument. Otherwise every static size is a constant."""
    decided = schedule(tuned_for(graph, target))
    order, graph = decided.order, decided.order.graph
    arrays = {node: n for n, node in enumerate(node for node in graph.inputs if not node.attributes.weight)}
    weights = [node for node in graph.inputs if node.attributes.weight]
    planner = _Planner(target, steady, len(weights) - len(decided.folded), decided.folded)
    owners = list(map(order.owner, order.outputs))
    outside = {node: Place("output", number) for number, node in enumerate(owners) if node not in decided.arena.slot_of}
    outside |= {node: Place("input", number) for node, number in arrays.items()}
    found = {name for node in graph.nodes for name in defined_by(node)}
    scope = _Scope(planner, decided, outside, {node: number for number, node in enumerate(weights)})
    # The others are checked before the run.
    scope.pending = [each for each in graph.requirements if not found.isdisjoint(each.symbols)]
    requirements = tuple(each for each in graph.requirements if found.isdisjoint(each.symbols))
    first = planner.sizer
    with lengths.typically(decided.fusion.graph.typical):
        spans = [scope.steps_for(number) for number in range(len(order.steps))]
    steps = [step.finished() if isinstance(step, Sizer) else step for step in itertools.chain([first], *spans)]
    cells, opening = planner.cells, steps.pop(0)
    assert isinstance(opening, Sizing)
    is_sized = cells.count > HEAP_TOP + 1
    if is_sized:
        steps.insert(0, opening._replace(instructions=(*cells.opening, *opening.instructions)))
    ends = list(itertools.accumulate(map(len, spans), initial=int(is_sized)))
    writes = [any(order.owner(node) in arrays for group in step for node in group.writes) for step in order.steps]
    plan = Plan(
        steps=tuple(steps),
        span_ends=tuple(ends[1:]),
        symbols=tuple(planner.symbols.values()),
        input_count=len(arrays),
        outputs=tuple(
            Output(node.shape, node.dtype, arrays.get(owner), None if owner in outside else scope.place(Pointer(owner)))
            for node, owner in zip(graph.outputs, owners, strict=True)
        ),
        weights=tuple(planner.weights),
        folds=tuple(Fold(print_graph(each.graph), each.sources) for each in planner.folded),
        slots=tuple(planner.slots),
        cell_count=cells.count if is_sized else 0,
        given=tuple(cells.given),
        measured=tuple(each for each in cells.of_symbol.items() if each[0] not in cells.given),
        requirements=requirements,
        first_write=ends[[*writes, True].index(True)],
        extras=tuple(sorted({extra for unit in planner.symbols for extra in unit.extras(target)})),
    )
    return Planned(plan, {symbol: unit for unit, symbol in planner.symbols.items()}, decided, scope.place_at)


def _in_panels(matrix: Node, width: int) -> Node:
    *outer, columns = matrix.shape
    count, rest = divmod(lengths.estimate(columns), width)
    parts = [build.narrow(matrix, -1, 0, count * width)] if count else []
    if rest:
        parts.append(build.pad(build.narrow(matrix, -1, count * width, rest), -1, 0, width - rest))
    panels = [build.reshape(part, (*outer, part.shape[-1] // width, width)) for part in parts]
    return build.concat([build.move_axis(each, -2, -3) for each in panels], matrix.ndim - 2)


class _Planner:
    """What the outermost graph and the bodies of its loops share. `given` counts the weights that are not folded."""

    def __init__(self, target: Target, steady: SteadySizes | None, given: int, folded: list[Folded]) -> None:
        self.target, self.steady, self.given, self.folded = target, steady, given, list(folded)
        self.weights: dict[Weight, int] = {}
        self.symbols: dict[Unit, str] = {}
        self.slots: list[int] = []
        self.cells = Cells()
        # The last one so far, which computes what the next steps need.
        self.sizer = Sizer(self.cells)

    def new_sizer(self) -> Sizer:
        self.sizer = Sizer(self.cells)
        return self.sizer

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
        # The requirements that wait for lengths which are still to be found, and those lengths.
        self.pending = list(self.order.graph.requirements)
        self._unknown = {name for node in self.order.graph.nodes for name in defined_by(node)}
        self._slots = [self._new_slot(number) for number in range(len(decided.arena.slots))]
        self._step = 0
        self._copies: dict[tuple[Node, Panels], Place] = {}
        self.preparations: list[_Step] = []

    def all_steps(self) -> list[_Step]:
        return [step for number in range(len(self.order.steps)) for step in self.steps_for(number)]

    def steps_for(self, number: int) -> list[_Step]:
        groups, arena, self._step = self.order.steps[number], self.schedule.arena, number
        for slot in arena.opened[number]:
            if self._slots[slot].kind == "heap":
                self.planner.sizer.allocate(self._slots[slot], arena.slots[slot])
        root = groups[0].roots[0]
        if groups[0].kind == "eager":
            return [self._eager(groups[0])]
        if groups[0].kind not in ("loop", "measure"):
            return [self._kernel(groups)]
        steps = self._loop(root) if groups[0].kind == "loop" else []
        if not is_sized_apart(root):
            return steps
        sizer = self.planner.new_sizer()
        if groups[0].kind == "measure":
            sizer.measure(defined_by(root)[0], self.place(Pointer(without_reshapes(root.operands[0]))))
        self._unknown.difference_update(defined_by(root))
        self.check_requirements()
        return [*steps, sizer]

    def check_requirements(self) -> None:
        pending, self.pending = self.pending, []
        for requirement in pending:
            if self._unknown.isdisjoint(requirement.symbols):
                self.planner.sizer.require(requirement)
            else:
                self.pending.append(requirement)

    def place(self, pointer: Pointer) -> Place:
        return self.place_at(pointer, self._step)

    def place_at(self, pointer: Pointer, step: int) -> Place:
        if pointer.layout and pointer.node not in self.sources:
            return self._packed(pointer.node, pointer.layout)
        owner = self.order.owner(pointer.node, step)
        if owner in self.sources:
            weight, weights = Weight(self.sources[owner], pointer.layout), self.planner.weights
            start = Place("weight", weights.setdefault(weight, len(weights)))
        else:
            start = self.outside.get(owner) or self._in_arena(owner)
        return self.planner.sizer.moved(start, pointer.offset * pointer.node.dtype.itemsize)

    def _packed(self, view: Node, layout: Panels) -> Place:
        """A slot that is filled with a view of one of this body's inputs before the first step."""
        if (view, layout) not in self._copies:
            base, _ = strided_view(view)
            packing = extracted(_in_panels(view, layout.width), {base: 0}).graph
            self.schedule.preparations.append(decided := schedule(packing))
            (source,), (result,) = decided.order.graph.inputs, decided.order.outputs
            self.planner.slots.append(lengths.estimate(result.size) * result.dtype.itemsize)
            slot = self._copies[view, layout] = Place("slot", len(self.planner.slots) - 1)
            scope = _Scope(self.planner, decided, {source: self.outside[base], decided.order.owner(result): slot}, {})
            self.preparations += scope.all_steps()
        return self._copies[view, layout]

    def _in_arena(self, owner: Node) -> Place:
        arena = self.schedule.arena
        return self._slots[arena.slot_of[owner]]._replace(offset=arena.offset_of.get(owner, 0))

    def _new_slot(self, number: int) -> Place:
        sizes: Any = self.schedule.arena.slots[number]
        if number in self.schedule.arena.handed_on or not all(isinstance(size, int) for size in sizes):
            return self.planner.cells.new_heap_place()
        self.planner.slots.append(max(sizes))
        return Place("slot", len(self.planner.slots) - 1)

    def _loop(self, loop: Node) -> list[_Step]:
        planner, body = self.planner, self.schedule.bodies[loop]
        graph = body.order.graph
        pairs = list(zip(graph.inputs, loop.operands, strict=False))
        outside = {node: self.place(Pointer(without_reshapes(x))) for node, x in pairs if not node.attributes.weight}
        sources = {node: self.sources[operand] for node, operand in pairs if node.attributes.weight}
        captured = list(sources.values())
        for node, fold in zip(graph.inputs[len(pairs) :], body.folded, strict=True):
            sources[node] = planner.add_fold(fold.graph, [captured[source] for source in fold.sources])
        scope = _Scope(planner, body, outside, sources)
        planner.sizer.assign(lengths_in(loop.attributes, (node.shape for node in loop.operands)))
        # Otherwise the body is sized once, with what is around it.
        steps: list[_Step] = [planner.new_sizer()] if is_sized_apart(loop) else []
        scope.check_requirements()
        steps += scope.all_steps()
        if defined_by(loop):
            steps.append(sizer := planner.new_sizer())
            sizer.assign(lengths_in(loop.attributes, (node.shape for node in graph.outputs)))
            for position in resized_positions(loop):
                sizer.swap(outside[graph.inputs[position]], scope.place(Pointer(body.order.outputs[position])))
        flag = outside[graph.inputs[len(loop.attributes.results) - 1]]
        inside = [*scope.preparations, *steps, Jump(flag, True, -len(steps))]
        return [Jump(flag, False, len(inside) + 1), *inside]

    def _kernel(self, groups: list[Group]) -> KernelStep:
        launches = [lower(group, self.planner.target) for group in groups]
        kernels = tuple(kernel_for(launch, self.planner.steady) for launch in launches)
        arguments = [argument for launch in launches for argument in launch.arguments.values()]
        unit: Unit = kernels[0]
        tasks = lengths.total(launch.tasks for launch in launches)
        shards = functools.reduce(lengths.minimum, (launch.shards for launch in launches))
        if len(launches) > 1:
            together: Length = 1
            if groups[0].kind != "matmul":
                is_tiny = is_at_most(lengths.total(group.size for group in groups), _TINY_ELEMENTS)
                together += is_tiny * lengths.maximum(tasks - 1, 0)
            take_turns = len({launch.tasks for launch in launches}) == 1
            unit = Joined(kernels, tuple(len(launch.checks) for launch in launches), take_turns)
            arguments[:0] = [together, *(launch.tasks for launch in launches)]
            tasks //= together
        scratch_bytes: Length = 0
        for launch in launches:
            scratch_bytes = lengths.maximum(scratch_bytes, launch.scratch_bytes)
        sizer = self.planner.sizer
        return KernelStep(
            self.planner.symbol(unit),
            sizer.word(tasks),
            sizer.word(shards),
            sizer.scratch(scratch_bytes),
            launches[0].flush_subnormals,
            tuple(self.place(each) if isinstance(each, Pointer) else sizer.word(each) for each in arguments),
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
