"""A graph at each stage of compiling, as text."""

import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from brograph.codegen import llvm
from brograph.codegen.target import Target, parse_target
from brograph.codegen.units import Unit
from brograph.compiler import options
from brograph.compiler.planner import make_plan, tuned_for
from brograph.ir.graph import Graph, in_order
from brograph.ir.node import Kind, Node, Source, label_of
from brograph.ir.passes.pipeline import PASSES, after_each_pass
from brograph.ir.schedule.groups import Group
from brograph.ir.schedule.scheduler import Schedule, schedule
from brograph.ir.text import name_nodes, print_graph, print_node

STAGES = ("graph", *PASSES, "kernels", "llvm", "asm")


class KernelSummary(NamedTuple):
    kind: str
    # The nodes that do work. Those that need a loop of their own come first, and the rest in order.
    operations: tuple[str, ...]
    # That of the first of them.
    source: Source | None
    # Those of all its nodes, in order.
    labels: tuple[str, ...]


def stage_text(graph: Graph, stage: str) -> str:
    if stage not in STAGES:
        raise ValueError(f"unknown stage {stage!r}: use one of {', '.join(STAGES)}")
    if stage == "graph" or stage in PASSES:
        return print_graph(graph_after(graph, stage))
    if stage == "kernels":
        return _kernels_text(schedule(tuned(graph)))
    target = parse_target(options.TARGET.get())
    units = make_plan(graph, target).units.values()
    if stage == "asm":
        return "\n".join(llvm.assembly(unit.source(target), target.using(unit.extras(target))) for unit in units)
    return "\n".join(llvm_text(unit, target) for unit in units)


def tuned(graph: Graph) -> Graph:
    """The graph as the passes get it, for the target in force."""
    return graph if graph.precision == "highest" else tuned_for(graph, parse_target(options.TARGET.get()))


def graph_after(graph: Graph, stage: str) -> Graph:
    """`stage` is "graph" or a pass."""
    return (
        graph
        if stage == "graph"
        else next(result for name, result, _ in after_each_pass(tuned(graph)) if name == stage)
    )


def llvm_text(unit: Unit, target: Target) -> str:
    # Templates indent by their own structure. LLVM's convention is to indent all but labels.
    lines = filter(None, map(str.strip, unit.source(target).splitlines()))
    tidied = (
        line if line.endswith(":") or line.startswith(("define", "declare", "}")) else f"  {line}" for line in lines
    )
    return "\n".join([f"; {unit.symbol}", *tidied, ""])


def kernel_summaries(graph: Graph) -> list[KernelSummary]:
    """One for each launch, in order."""
    return [summarise(step) for step in schedule(tuned(graph)).order.steps]


def summarise(step: list[Group]) -> KernelSummary:
    nodes = [node for group in step for node in nodes_of(group)]
    work = [node for node in nodes if node.kind not in (Kind.VIEW, Kind.GENERATED) or node.name == "gather"]
    work = sorted(work, key=lambda node: node.kind in (Kind.ELEMENTWISE, Kind.VIEW)) or nodes[::-1]
    # One constant serves all that spell it.
    labels = dict.fromkeys(filter(None, (label_of(node.source) for node in nodes if node.name != "full")))
    return KernelSummary(step[0].kind, tuple(node.name for node in work), work[0].source, tuple(labels))


def nodes_of(group: Group) -> list[Node]:
    """The roots, the inlined nodes, and the views that the kernel reads through strides."""
    return in_order(group.roots, group.reads)


def names_in(decided: Schedule) -> dict[Node, str]:
    """What the `kernels` stage calls each node, in the graph's order."""
    # The copies that the order adds, as of a state's new value, are not in the graph.
    written = (node for step in decided.order.steps for group in step for node in group.writes)
    return name_nodes(dict.fromkeys([*decided.fusion.graph.nodes, *decided.order.outputs, *written]))


def why_stored(decided: Schedule, node: Node) -> str:
    is_for_later = node.name == "copy" and node.operands[0] in decided.order.recomputed
    usual = "a value is computed again from it" if is_for_later else "it is the new value of a state"
    return decided.fusion.reasons.get(node, usual)


def where_stored(decided: Schedule, node: Node, step: int, names: Mapping[Node, str]) -> str:
    owner = decided.order.owner(node, step)
    if owner.name == "input":
        return f"place of {names[owner]}"
    if owner in decided.arena.offset_of:
        return f"slot {decided.arena.slot_of[owner]}, from byte {decided.arena.offset_of[owner]}"
    return f"slot {decided.arena.slot_of[owner]}" if owner in decided.arena.slot_of else "an output"


def step_title(kind: str) -> str:
    return {"eager": "eager step", "loop": "loop", "measure": "length"}.get(kind, f"{kind} kernel")


def _kernels_text(decided: Schedule) -> str:
    names = names_in(decided)
    rank = {node: number for number, node in enumerate(names)}
    lines = [print_node(node, names) for node in decided.fusion.graph.inputs]
    for number, step in enumerate(decided.order.steps):
        for group in step:
            lines.append(f"\n# {number}: {step_title(group.kind)}" + (", joined" if len(step) > 1 else ""))
            for node in sorted(nodes_of(group), key=rank.__getitem__):
                lines.append(print_node(node, names))
                if node in group.writes:
                    place = where_stored(decided, node, number, names)
                    lines[-1] += f"  # stored in {place}: {why_stored(decided, node)}"
                if node in decided.bodies:
                    lines[-1] += f" {{\n{textwrap.indent(_kernels_text(decided.bodies[node]), '    ')}}}"
    return "\n".join(lines) + "\n"
