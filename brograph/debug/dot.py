"""A graph in Graphviz's DOT language."""

from collections.abc import Iterable, Mapping

from brograph.compiler.listing import graph_after, names_in, nodes_of, step_title, tuned, why_stored
from brograph.debug.wording import operation_text, own_source, source_text
from brograph.ir.graph import Graph
from brograph.ir.node import Node, type_text
from brograph.ir.passes.pipeline import PASSES
from brograph.ir.schedule.scheduler import Schedule, schedule
from brograph.ir.text import name_nodes
from brograph.system.errors import printable

# Graphviz reads entities and backslash sequences in a label, even in a plain one.
_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"}


def stage_dot(graph: Graph, stage: str) -> str:
    """From `kernels` on, the stages look the same."""
    return (
        _graph_dot(graph_after(graph, stage)) if stage in ("graph", *PASSES) else _kernels_dot(schedule(tuned(graph)))
    )


def _graph_dot(graph: Graph) -> str:
    names = name_nodes(graph.nodes)
    keys = {node: f"n{number}" for number, node in enumerate(graph.nodes)}
    outputs = set(graph.outputs)
    lines = [_node(keys[node], node, names, node in outputs) for node in graph.nodes]
    lines += [f"{keys[operand]} -> {keys[node]};" for node in graph.nodes for operand in node.operands]
    return _digraph(lines)


def _kernels_dot(decided: Schedule) -> str:
    """A cluster for each launch. A node that several kernels compute appears in each."""
    names = names_in(decided)
    numbers = {node: number for number, node in enumerate(names)}
    steps = [list(dict.fromkeys(node for group in step for node in nodes_of(group))) for step in decided.order.steps]
    stored = {
        node: f"k{number}n{numbers[node]}"
        for number, step in enumerate(decided.order.steps)
        for group in step
        for node in group.writes
    }
    lines, edges = [], []
    outside = dict.fromkeys(decided.order.graph.inputs)
    for number, (step, nodes) in enumerate(zip(decided.order.steps, steps, strict=True)):
        keys = {node: f"k{number}n{numbers[node]}" for node in nodes}
        lines += [f"subgraph cluster{number} {{", f"label={_quoted(f'{number}: {step_title(step[0].kind)}')};"]
        lines += [*(_node(keys[node], node, names, node in stored) for node in nodes), "}"]
        for node in nodes:
            for operand in node.operands:
                if operand in keys:
                    edges.append(f"{keys[operand]} -> {keys[node]};")
                elif operand in stored:
                    edges.append(f"{stored[operand]} -> {keys[node]} [label={_quoted(why_stored(decided, operand))}];")
                else:
                    outside[operand] = None
                    edges.append(f"n{numbers[operand]} -> {keys[node]};")
    return _digraph([*lines, *(_node(f"n{numbers[node]}", node, names, False) for node in outside), *edges])


def _node(key: str, node: Node, names: Mapping[Node, str], is_bold: bool) -> str:
    parts = (
        f"{names[node]} = {operation_text(node)}",
        type_text(node.shape, node.dtype),
        source_text(own_source(node)),
    )
    label = _quoted(*filter(None, parts))
    return f"{key} [label={label}{', shape=ellipse' * (node.name == 'input')}{', penwidth=2' * is_bold}];"


def _digraph(lines: Iterable[str]) -> str:
    defaults = [f'{kind} [fontname="sans-serif", fontsize=10];' for kind in ("graph", "node", "edge")]
    return "digraph {\n" + "".join(f"  {line}\n" for line in (*defaults, "node [shape=box];", *lines)) + "}\n"


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'
