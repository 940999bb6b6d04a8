"""Compares a compiled program with eager NumPy, and finds the first pass or kernel that is at fault.

Each kernel is judged on the values that it really read, so an error neither builds up nor spreads to the next.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from brograph.codegen.units import Pointer
from brograph.compiler import driver, options
from brograph.compiler.listing import names_in, summarise
from brograph.debug.call import Call, call_of
from brograph.debug.reference import Reference, has_nan, largest_difference
from brograph.debug.wording import counted, operation_text, source_text, table_text
from brograph.ir.bodies import nested_nodes
from brograph.ir.graph import Graph, verify
from brograph.ir.interpret import prepared
from brograph.ir.node import Array, Node, Source, type_text
from brograph.ir.passes.fold import Folded
from brograph.ir.passes.pipeline import PASSES, after_each_pass
from brograph.ir.schedule.groups import Group
from brograph.programs.program import Program
from brograph.system.errors import CompilerError, printable


@dataclass(frozen=True)
class Finding:
    """`name` is that of the pass, input or output, or the kernel's number."""

    place: Literal["pass", "kernel", "input", "output"]
    name: str | int
    source: Source | None
    detail: str

    def __str__(self) -> str:
        line = source_text(self.source)
        return printable(f"{self.place} {self.name}{f' ({line})' if line else ''}: {self.detail}.")


@dataclass(frozen=True)
class OutputCheck:
    name: str
    type: str
    # Infinite where only one side is NaN.
    largest_difference: float
    agrees: bool
    has_nan: bool


def outputs_text(outputs: list[OutputCheck]) -> str:
    rows = [
        (
            each.name,
            each.type,
            f"{each.largest_difference:.1e}",
            ("agrees" if each.agrees else "DIFFERS") + (", holds NaN" if each.has_nan else ""),
        )
        for each in outputs
    ]
    return table_text(("Output", "Type", "Largest difference", "Verdict"), rows, numeric=0)


def outputs_json(outputs: list[OutputCheck]) -> list[dict[str, Any]]:
    """JSON has no infinity."""
    return [
        asdict(each) | ({"largest_difference": None} if math.isinf(each.largest_difference) else {}) for each in outputs
    ]


@dataclass(frozen=True)
class Report:
    outputs: list[OutputCheck]
    passes: int
    kernels: int
    first_difference: Finding | None
    # The first NaN that eager has as well. One that it has not is a difference.
    first_nan: Finding | None

    @property
    def agrees(self) -> bool:
        return self.first_difference is None

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **asdict(self), "outputs": outputs_json(self.outputs)}

    def __str__(self) -> str:
        lines = [outputs_text(self.outputs), ""]
        if self.agrees:
            lines.append(f"Compiled agrees with eager. Passes checked: {self.passes}. Kernels checked: {self.kernels}.")
        else:
            lines.append(f"The first difference is in {self.first_difference}")
        if self.first_nan:
            lines.append(f"The first NaN is in {self.first_nan}")
        return "\n".join(lines)


def check(program: Program, *inputs: Any, keep: dict[str, Array] | None = None) -> Report:
    """Leaves the program's states as they are.

    `keep` takes each input, and each value that a kernel stores, under its name in the `kernels` stage. What eager
    makes of the same kernel's operands follows, under that name with ".eager" after it.
    """
    call, executable = call_of(program, inputs), program.parts.runnable.executable
    if call.graph.precision != "highest":
        # Eager has no other precision. `compare_precision` measures what this one adds.
        call = replace(call, graph=replace(call.graph, precision="highest"))
        executable = driver.build(call.graph, call.weights, specialise=True)
    names = [str(spec.name) for spec in program.outputs]
    state_names = {state: name for name, state in program.state.items()}
    names += [f"state {state_names[state]}" for state in program.parts.runnable.traced.written]
    eager = _reference(call, prepared(call.graph), [])
    _require_repeatable(call, eager)

    differences = list(itertools.islice(_wrong_passes(call, eager, names), 1))
    kernels = _KernelCheck(call, keep)
    differences += kernels.differences()

    # The program's own code, run whole: it may have come from a cache or a file.
    executable = executable.with_weights(call.weights)
    try:
        results = executable.bind(call.symbols).run(call.arrays(), options.THREADS.get())
    except IndexError:
        if not differences:
            raise
        results = []
    outputs = []
    for number, (name, got) in enumerate(zip(names, results, strict=False)):
        mismatch = eager.mismatch(number, got)
        distance = largest_difference(got, eager.values[number])
        outputs.append(OutputCheck(name, type_text(got.shape, got.dtype), distance, not mismatch, has_nan(got)))
        if mismatch:
            detail = f"{mismatch}. No pass or kernel differs when compiled again and run by itself"
            differences.append(Finding("output", name, call.graph.outputs[number].source, detail))
    return Report(outputs, len(PASSES), len(kernels.steps), next(iter(differences), None), kernels.first_nan)


def _reference(call: Call, graph: Graph, folded: list[Folded]) -> Reference:
    values = [*call.input_values().values(), *(_fold_reference(call, each).values[0] for each in folded)]
    return Reference(dict(zip(graph.inputs, values, strict=True)), graph.outputs, call.symbols, graph)


def _fold_reference(call: Call, fold: Folded) -> Reference:
    sources = [call.weights[source].borrow() for source in fold.sources]
    return Reference(dict(zip(fold.graph.inputs, sources, strict=True)), fold.graph.outputs, {})


def _require_repeatable(call: Call, eager: Reference) -> None:
    if labels := [node.attributes.label for node in nested_nodes(call.graph) if node.name == "custom"]:
        again = _reference(call, prepared(call.graph), [])
        if any(map(largest_difference, again.values, eager.values)):
            raise ValueError(f"check: two eager runs differ, so a custom op is not pure: {counted(labels)}")


def _wrong_passes(call: Call, eager: Reference, names: list[str]) -> Iterator[Finding]:
    previous = call.graph
    for name, graph, folded in after_each_pass(call.graph):
        if graph is previous:
            continue
        previous = graph
        try:
            verify(graph)
            values = _reference(call, prepared(graph), folded).values
        except (CompilerError, IndexError) as error:
            yield Finding("pass", name, None, f"its graph does not run: {error}")
            return
        for number, value in enumerate(values):
            if mismatch := eager.mismatch(number, value):
                yield Finding("pass", name, None, f"in {names[number]}, {mismatch}")


class _KernelCheck:
    """Runs the plan a step at a time, and keeps a copy of each stored value for as long as a later step reads it."""

    def __init__(self, call: Call, keep: dict[str, Array] | None) -> None:
        self.call, self.kept = call, keep
        self.planned, self.compiled = driver.build_afresh(call.graph, call.weights)
        self.steps = self.planned.schedule.order.steps
        self.names = names_in(self.planned.schedule)
        self.values: dict[Node, Array] = {}
        self.first_nan: Finding | None = None

    def differences(self) -> Iterator[Finding]:
        yield from self._take_inputs()
        reads = [list(dict.fromkeys(node for group in step for node in group.reads)) for step in self.steps]
        last_reader = {node: number for number, nodes in enumerate(reads) for node in nodes}
        pauses = self.compiled.bind(self.call.symbols).stepwise(self.call.arrays(), options.THREADS.get())
        self.view = next(pauses)

        def memory(node: Node) -> Array:
            return self.view(self.planned.place(Pointer(node), number), node.shape, node.dtype)

        for number, step in enumerate(self.steps):
            yield from self._check_operands(number, reads[number], memory)
            try:
                self.view = next(pauses)
                yield from self._check_results(number, step, memory)
            except IndexError as error:
                yield Finding("kernel", number, summarise(step).source, f"it refuses what eager accepts: {error}")
                return
            for node in [*reads[number], *(node for group in step for node in group.writes)]:
                if node.name != "input" and last_reader.get(node, number) == number:
                    self.values.pop(node, None)

    def _take_inputs(self) -> Iterator[Finding]:
        call, inputs = self.call, self.planned.schedule.order.graph.inputs
        self.values = dict(zip(inputs, call.input_values().values(), strict=False))
        for node, value in self.values.items():
            if not node.attributes.weight:
                self._keep(self.names[node], value)
            if self.first_nan is None and has_nan(value):
                self.first_nan = Finding("input", node.attributes.name, None, "it holds one already")
        # The plan's further folds are those of loops' bodies, and are judged with their loop.
        folds = zip(inputs[len(self.values) :], self.planned.schedule.folded, self.planned.plan.folds, strict=False)
        for node, folded, fold in folds:
            self.values[node] = driver.folded(fold, [call.weights[source] for source in fold.sources]).borrow()
            reference = _fold_reference(call, folded)
            if mismatch := reference.mismatch(0, self.values[node]):
                yield Finding("pass", "fold", node.source, f"in the weight {self.names[node]}, {mismatch}")
            if self.first_nan is None and (origin := reference.nan_origin(0)):
                self.first_nan = Finding("pass", "fold", origin.source, _made_by(origin, self.names[node]))

    def _check_operands(self, number: int, reads: list[Node], memory: Callable[[Node], Array]) -> Iterator[Finding]:
        for node in reads:
            if node not in self.values:
                # No step stores uninitialised memory, or a copy that an update in place spares.
                (self.values[node],) = Reference(self.values, [node], self.view.symbols).values
                if node.name == "empty":
                    memory(node)[...] = self.values[node]
            is_weight = node.name == "input" and node.attributes.weight
            if not is_weight and memory(node).tobytes() != np.asarray(self.values[node]).tobytes():
                detail = f"{self.names[node]} is overwritten, or not yet written, when kernel {number} reads it"
                is_in_arena = self.planned.place(Pointer(node), number).kind in ("slot", "heap")
                yield Finding("pass", "memory" if is_in_arena else "order", node.source, detail)

    def _check_results(self, number: int, step: list[Group], memory: Callable[[Node], Array]) -> Iterator[Finding]:
        written = [node for group in step for node in group.writes]
        reads = {node for group in step for node in group.reads}
        for node in written:
            self.values.pop(node, None)  # It may be stored a second time.
        reference, summary = Reference(self.values, written, self.view.symbols), summarise(step)
        for position, node in enumerate(written):
            got, name = memory(node).copy(), self.names[node]
            self.values[node] = got
            self._keep(name, got)
            self._keep(f"{name}.eager", reference.values[position])
            if mismatch := reference.mismatch(position, got):
                detail = (
                    f"it is a {summary.kind} kernel of {counted(summary.operations, most=6)}. In {name}, {mismatch}"
                )
                yield Finding("kernel", number, summary.source, detail)
            elif self.first_nan is None and (origin := reference.nan_origin(position)) and origin not in reads:
                self.first_nan = Finding("kernel", number, origin.source, _made_by(origin, name))

    def _keep(self, name: str, value: Array) -> None:
        if self.kept is not None:
            self.kept[name] = value


def _made_by(origin: Node, stored: str) -> str:
    return f"{operation_text(origin)} makes it, in eager as well, and it is stored in {stored}"
