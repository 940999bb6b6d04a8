"""One self-contained page that draws a graph's kernels, with their source lines, LLVM IR and assembly."""

import linecache
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from brograph.codegen import llvm
from brograph.codegen.target import Target, parse_target
from brograph.codegen.units import Unit
from brograph.compiler import options, progress
from brograph.compiler.listing import llvm_text, names_in, nodes_of, step_title, summarise, where_stored, why_stored
from brograph.compiler.planner import Planned, make_plan
from brograph.debug.wording import counted, operation_text, own_source
from brograph.ir.graph import Graph
from brograph.ir.node import Node, Source, type_text
from brograph.ir.schedule.groups import Group
from brograph.ir.text import print_node

_CONTEXT_LINES = 3


@progress.shown()
def graph_page(graph: Graph, title: str) -> str:
    target = parse_target(options.TARGET.get())
    data = _Description(make_plan(graph, target), target).whole()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(title=title, target=target.name, data=data)


class _Description:
    """The data that the page's scripts draw. Nodes, kernels and files refer to each other by their positions."""

    def __init__(self, planned: Planned, target: Target) -> None:
        self.planned, self.schedule, self.target = planned, planned.schedule, target
        self.names = names_in(self.schedule)
        self.numbers = {node: number for number, node in enumerate(self.names)}
        self.outputs = set(self.schedule.order.outputs)
        self.lines: dict[str, set[int]] = defaultdict(set)
        for file, line in filter(None, map(own_source, self.names)):
            self.lines[file].add(line)
        self.files = {file: number for number, file in enumerate(self.lines)}

    def whole(self) -> dict[str, Any]:
        steps = zip(self.schedule.order.steps, self.planned.plan.span_symbols(), strict=True)
        return {
            "nodes": list(map(self._node, self.names)),
            "kernels": [self._kernel(number, groups, symbol) for number, (groups, symbol) in enumerate(steps)],
            "files": [{"path": file, "lines": _excerpt(file, lines)} for file, lines in self.lines.items()],
            "code": self._code(),
        }

    def _node(self, node: Node) -> dict[str, Any]:
        return {
            "name": self.names[node],
            "primitive": node.name,
            "label": operation_text(node),
            "type": type_text(node.shape, node.dtype),
            "text": print_node(node, self.names),
            "operands": [self.numbers[operand] for operand in node.operands],
            "source": self._source(own_source(node)),
            "isOutput": node in self.outputs,
        }

    def _kernel(self, number: int, groups: list[Group], symbol: str | None) -> dict[str, Any]:
        summary = summarise(groups)
        return {
            "kind": summary.kind,
            "title": step_title(summary.kind) + (f", {len(groups)} joined" if len(groups) > 1 else ""),
            "holds": counted(summary.operations),
            "source": self._source(summary.source),
            "nodes": sorted(self._numbered(node for group in groups for node in nodes_of(group))),
            "reads": sorted(self._numbered(node for group in groups for node in group.reads)),
            "writes": [
                {
                    "node": self.numbers[node],
                    "reason": why_stored(self.schedule, node),
                    "place": where_stored(self.schedule, node, number, self.names),
                }
                for group in groups
                for node in group.writes
            ],
            "symbols": [] if symbol is None else _with_callees(self.planned.units[symbol]),
        }

    def _code(self) -> dict[str, dict[str, str]]:
        code = {}
        for number, (symbol, unit) in enumerate(self.planned.units.items(), 1):
            progress.report(f"compiling kernel {number} of {len(self.planned.units)}")
            assembly = llvm.assembly(unit.source(self.target), self.target.using(unit.extras(self.target)))
            code[symbol] = {"llvm": llvm_text(unit, self.target), "asm": assembly}
        return code

    def _numbered(self, nodes: Iterable[Node]) -> list[int]:
        return [self.numbers[node] for node in dict.fromkeys(nodes)]

    def _source(self, source: Source | None) -> tuple[int, int] | None:
        return (self.files[source[0]], source[1]) if source and source[0] in self.files else None


def _with_callees(unit: Unit) -> list[str]:
    units = [unit]
    for each in units:
        units += [callee for callee in each.callees() if callee not in units]
    return [each.symbol for each in units]


def _excerpt(file: str, lines: set[int]) -> list[tuple[int, str]]:
    """The given lines and those around them, with their numbers. Where the file cannot be read, only the numbers."""
    if lines == {0}:
        return [(0, file)]  # A label.
    linecache.checkcache(file)
    # An artifact or text IR may name any path, and a page gets passed around.
    text = linecache.getlines(file) if file.endswith(".py") and os.path.isfile(file) else []
    near = {line + offset for line in lines for offset in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
    readable = {number: text[number - 1].rstrip() for number in near if 0 < number <= len(text)}
    return sorted((dict.fromkeys(lines, "") | readable).items())
