"""Writes a graph, or single nodes of it, as text."""

import re
import textwrap
from collections.abc import Iterable, Mapping

from brograph.ir.bodies import Body, bodies_of
from brograph.ir.graph import Graph
from brograph.ir.lengths import symbol
from brograph.ir.node import Node
from brograph.ir.text.values import print_length, print_type, print_value

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


def print_graph(graph: Graph, sources: bool = False) -> str:
    """Text from which `parse_graph` makes an equal graph. With `sources`, it has each node's source line too."""
    names = name_nodes(graph.nodes)
    lines = [print_node(node, names, sources) + _blocks(node, sources) for node in graph.nodes]
    for small, large, message in graph.requirements:
        lines.append(f"require {print_length(small)} <= {print_length(large)}, {print_value(message)}")
    lines += [f"typical {print_length(symbol(name))} = {value}" for name, value in graph.typical]
    lines += [f"precision {graph.precision}"] if graph.precision != "highest" else []
    lines += [f"quantize {graph.quantize}"] if graph.quantize else []
    for output, source in graph.updates.items():
        lines.append(f"update {names[graph.inputs[source]]} with output {output}")
    lines += [f"keep {names[node]}" for node in graph.kept]
    lines.append(f"return {', '.join(names[node] for node in graph.outputs)}".rstrip())
    return "\n".join(lines) + "\n"


def _blocks(node: Node, sources: bool) -> str:
    return "".join(f" {{\n{textwrap.indent(print_graph(body.graph, sources), '    ')}}}" for body in bodies_of(node))


def name_nodes(nodes: Iterable[Node]) -> dict[Node, str]:
    """`%0`, `%1`, ... in order, except that an input goes by its own name if that is plain and not taken."""
    names: dict[Node, str] = {}
    taken: set[str] = set()
    for node in nodes:
        name = node.attributes.name if node.name == "input" else ""
        if _PLAIN_NAME.fullmatch(name) and name not in taken:
            taken.add(name)
            names[node] = f"%{name}"
        else:
            names[node] = f"%{len(names) - len(taken)}"
    return names


def print_node(node: Node, names: Mapping[Node, str], source: bool = False) -> str:
    """The line that defines `node`, without its bodies. `names` covers it and its operands."""
    arguments = [names[operand] for operand in node.operands]
    if node.attributes:
        implied = {**node.attributes._field_defaults, "shape": node.shape, "dtype": node.dtype}
        if node.name == "input":
            implied["name"] = names[node][1:]
        for field, value in zip(node.attributes._fields, node.attributes, strict=True):
            if isinstance(value, Body):
                continue
            text = print_value(value)
            # Compared as text, because 0, 0.0, -0.0 and False are equal.
            if field not in implied or text != print_value(implied[field]):
                arguments.append(f"{field}={text}")
    line = f"{names[node]} = {node.name}({', '.join(arguments)}) : {print_type(node.shape, node.dtype)}"
    return f"{line} @ {print_value(node.source[0])}:{node.source[1]}" if source and node.source else line
