"""What each pass changes, as a unified diff of the graph's text."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from brograph.compiler.listing import tuned
from brograph.ir.graph import Graph
from brograph.ir.node import Node
from brograph.ir.passes.pipeline import after_each_pass
from brograph.ir.text import name_nodes, print_node


def pass_diffs(graph: Graph, only: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each pass's name and the lines of its diff. Nodes keep their names from the stage before, so few lines differ."""
    stage = "graph"
    for name, result, _ in after_each_pass(tuned(graph)):
        if only in (None, name):
            names = name_nodes(graph.nodes)
            before, after = _lines(graph, names), _lines(result, _carried_names(graph, names, result))
            yield name, list(difflib.unified_diff(before, after, stage, name, lineterm="", n=2))
        stage, graph = name, result


def _lines(graph: Graph, names: Mapping[Node, str]) -> list[str]:
    returned = ", ".join(names[node] for node in graph.outputs)
    return [*(print_node(node, names) for node in graph.nodes), f"return {returned}"]


def _carried_names(old: Graph, old_names: Mapping[Node, str], new: Graph) -> dict[Node, str]:
    """Passes rebuild every node that follows a change, so a node is recognised by its looks and its operands."""
    unclaimed: dict[Hashable, dict[Node, None]] = defaultdict(dict)
    for node in old.nodes:
        for clue in _clues(node, old_names):
            unclaimed[clue][node] = None
    old_alike, new_alike = _by_looks(old), _by_looks(new)
    # Where as many look alike before as after, they are the same ones, though their operands may have changed.
    paired = {
        node: earlier
        for looks, nodes in new_alike.items()
        if len(nodes) == len(old_alike[looks])
        for node, earlier in zip(nodes, old_alike[looks], strict=True)
    }
    fresh = (f"%{number}" for number in itertools.count(len(old_names)))
    names: dict[Node, str] = {}
    for node in new.nodes:
        if node in paired:
            names[node] = old_names[paired[node]]
        elif candidates := next(filter(None, map(unclaimed.get, _clues(node, names))), None):
            earlier = next(iter(candidates))
            names[node] = old_names[earlier]
            for clue in _clues(earlier, old_names):
                del unclaimed[clue][earlier]
        else:
            names[node] = next(fresh)
    return names


def _clues(node: Node, names: Mapping[Node, str]) -> list[Hashable]:
    """The best first: its looks with all its operands, and then with any one of them."""
    operands = [names[operand] for operand in node.operands]
    return [(_looks(node), tuple(operands)), *((_looks(node), *each) for each in enumerate(operands))]


def _looks(node: Node) -> Hashable:
    return node.name, node.attributes, node.shape, node.dtype, node.source


def _by_looks(graph: Graph) -> dict[Hashable, list[Node]]:
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        alike[_looks(node)].append(node)
    return alike
