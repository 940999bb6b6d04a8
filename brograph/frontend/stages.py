"""A graph at each stage of compiling, as text."""

from typing import NamedTuple

from brograph.codegen import llvm
from brograph.codegen.target import parse_target
from brograph.frontend import options
from brograph.frontend.planner import make_plan
from brograph.ir.graph import Graph
from brograph.ir.groups import Group
from brograph.ir.node import Kind, Node, Source, type_text
from brograph.ir.passes.pipeline import PASSES, Schedule, after_each_pass, schedule
from brograph.ir.text import name_nodes, print_graph, print_node

STAGES = ("graph", *PASSES, "kernels", "llvm", "asm")


class KernelSummary(NamedTuple):
    kind: str
    operations: tuple[str, ...]
    outputs: str
    source: Source | None


def stage_text(graph: Graph, stage: str) -> str:
    if stage not in STAGES:
        raise ValueError(f"unknown stage {stage!r}: use one of {', '.join(STAGES)}")
    if stage == "graph":
        return print_graph(graph)
    if stage in PASSES:
        return next(print_graph(result) for name, result, _ in after_each_pass(graph) if name == stage)
    if stage == "kernels":
        return _kernels_text(schedule(graph))
    target = parse_target(options.TARGET.get())
    sources = {symbol: unit.source(target) for symbol, unit in make_plan(graph, target, True).units.items()}
    if stage == "asm":
        return "\n".join(llvm.assembly(source, target) for source in sources.values())
    return "\n".join(f"; {symbol}\n{_tidied(source)}\n" for symbol, source in sources.items())


def kernel_summaries(graph: Graph) -> list[KernelSummary]:
    """One for each launch, in order."""
    return [summarise(step) for step in schedule(graph).order.steps]


def summarise(step: list[Group]) -> KernelSummary:
    nodes = [node for group in step for node in (*group.roots[:1], *group.inlined, *group.roots[1:])]
    work = [node for node in nodes if node.kind not in (Kind.VIEW, Kind.GENERATED) or node.name == "gather"] or nodes
    return KernelSummary(
        step[0].kind,
        tuple(node.name for node in work),
        ", ".join(type_text(node.shape, node.dtype) for group in step for node in group.writes),
        work[0].source,
    )


def _kernels_text(decided: Schedule) -> str:
    order, fusion = decided.order, decided.fusion
    # The copies that put a state's new value in place are not in the graph.
    nodes = list(dict.fromkeys([*fusion.graph.nodes, *order.outputs]))
    names, rank = name_nodes(nodes), {node: number for number, node in enumerate(nodes)}

    def note(node: Node) -> str:
        owner = order.owner(node)
        where = f"slot {decided.arena.slot_of[owner]}" if owner in decided.arena.slot_of else "an output"
        where = f"place of {names[owner]}" if owner.name == "input" else where
        return f"  # stored in {where}: {fusion.reasons.get(node, 'it is the new value of a state')}"

    lines = [print_node(node, names) for node in fusion.graph.inputs]
    for number, step in enumerate(order.steps):
        for group in step:
            title = "eager step" if group.kind == "eager" else f"{group.kind} kernel"
            lines.append(f"\n# {number}: {title}" + (", joined" if len(step) > 1 else ""))
            viewed = [
                view for (node, position), (base, _) in group.strided.items() for view in _views(node, position, base)
            ]
            for node in sorted({*group.roots, *group.inlined, *viewed}, key=rank.__getitem__):
                lines.append(print_node(node, names) + (note(node) if node in group.writes else ""))
    return "\n".join(lines) + "\n"


def _views(node: Node, position: int, base: Node) -> list[Node]:
    """The views between an operand of `node` and the buffer that it is read from."""
    chain = [node.operands[position]]
    while chain[-1] is not base:
        chain.append(chain[-1].operands[0])
    return chain[:-1]


def _tidied(source: str) -> str:
    """Templates indent by their own structure. LLVM's convention is to indent all but labels."""
    lines = filter(None, map(str.strip, source.splitlines()))
    return "\n".join(
        line if line.endswith(":") or line.startswith(("define", "declare", "}")) else f"  {line}" for line in lines
    )
