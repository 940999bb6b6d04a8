"""Text IR: the samples of every primitive, and a graph with symbolic lengths."""

import math

import numpy as np
from graphs import Draw

from brograph.cli.sources import load_graph
from brograph.compiler.listing import stage_text
from brograph.ir import dtypes, lengths
from brograph.ir.graph import Graph, in_order, verify
from brograph.ir.interpret import bind_lengths, prepared, run_reference
from brograph.ir.node import PRIMITIVES, Kind
from brograph.ir.text import parse_graph, print_graph
from file_fuzz.damage import damaged_bytes, damaged_text, rewritten

WORDS = [
    *PRIMITIVES,
    *dtypes.BY_NAME,
    "True",
    "False",
    "None",
    "nan",
    "inf",
    "1e999",
    "0.5",
    "()",
    "(0,)",
    '""',
    '"max"',
]
WORDS += ["n", "-n", "n*n", "rows", "(n // 0)", "min(n, 2)", "{", "}", "\n", "9" * 30, "9" * 5000, "(" * 99, "²"]
SYMBOLIC = """\
%x = input() : float32[rows, 8]
%total = input(weight=True) : float32[1, 8]
%0 = input(name="a table") : int8[512]
%1 = reduce(%x, combine="add", axes=(0,)) : float32[1, 8] @ "model.py":12
%2 = add(%total, %1) : float32[1, 8]
%3 = full(value=-0.0) : float32[min(4, rows), 2*(rows // 2) + 1]
%4 = slice(%0, starts=(0,), steps=(1,)) : int8[rows]
require rows <= 512, "too many rows"
update %total with output 0
return %2, %3, %4
"""
SMALL = 2**16


class TextFiles:
    def __init__(self, folder):
        self._path, self._texts = folder / "graph.txt", [[SYMBOLIC]] * 4
        for primitive in PRIMITIVES.values():
            if primitive.samples is not None and primitive.name not in ("custom", "constant"):
                texts = [print_graph(_graph_of(node)) for node in primitive.samples(Draw())]
                # Elementwise primitives are many, and share their few rules.
                self._texts += [texts] * (1 if primitive.kind is Kind.ELEMENTWISE else 6)

    def damaged(self, random):
        text = random.choice(random.choice(self._texts))
        if random.random() < 0.15:
            return rewritten(self._path, damaged_bytes(random, text.encode()))
        if random.random() < 0.6:
            text = _without_inferred_types(text)
        return rewritten(self._path, damaged_text(random, text, WORDS).encode())

    def read(self, path):
        graph = load_graph(str(path), [], [])
        verify(graph)
        text = print_graph(graph)
        assert print_graph(parse_graph(text)) == text
        assert_computes_its_types(graph)
        assert isinstance(stage_text(graph, "kernels"), str)


def _graph_of(output):
    return Graph(tuple(node for node in in_order([output]) if node.name == "input"), (output,))


def _without_inferred_types(text):
    """A declared type would refuse most damage before a primitive's own rule had to."""
    lines = []
    for line in text.split("\n"):
        name = line.partition(" = ")[2].partition("(")[0]
        is_inferred = name in PRIMITIVES and not {"shape", "dtype"} & set(PRIMITIVES[name].attributes._fields)
        lines.append(line.partition(" : ")[0] + " {" * line.endswith("{") if is_inferred else line)
    return "\n".join(lines)


def is_cheap(graph, symbols):
    """A graph may rightly ask for any amount of memory, also by a length from data, and a loop may never end."""
    if graph.definers:
        return False
    shapes = [bind_lengths(node.shape, symbols) for node in graph.nodes]
    is_small = all(math.prod(max(length, 1) for length in shape) <= SMALL for shape in shapes)
    return is_small and not any(node.name in ("loop", "scan", "cond", "custom") for node in graph.nodes)


def assert_computes_its_types(graph):
    """Kernels go by the nodes' shapes, so one that NumPy disagrees with stands for an access outside a buffer."""
    symbols = {name: 3 for node in graph.inputs for length in node.shape for name in lengths.symbols_of(length)}
    if graph.definers or any(
        lengths.evaluate(small, symbols) > lengths.evaluate(large, symbols) for small, large, _ in graph.requirements
    ):
        return
    if not is_cheap(graph, symbols) or not is_cheap(graph := prepared(graph), symbols):
        return
    values = {node: np.zeros(bind_lengths(node.shape, symbols), node.dtype) for node in graph.inputs}
    for node in graph.nodes[len(graph.inputs) :]:
        try:
            values[node] = run_reference(node, [values[each] for each in node.operands], symbols)
        except (IndexError, ValueError):
            if node.name == "check":
                return
            raise
        if node.kind is not Kind.EAGER:
            assert values[node].shape == bind_lengths(node.shape, symbols), f"{node} gives {values[node].shape}"
