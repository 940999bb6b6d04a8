"""A model's graph as plain Python objects. They hold no protobuf message, which would keep the whole file in memory."""

import graphlib
from dataclasses import dataclass, field
from typing import Any

import brograph as bg
from brograph.onnx.values import OnnxValue


@dataclass(eq=False)
class Node:
    domain: str
    op_type: str
    name: str
    # The version of `domain` that the node was written for.
    opset: int
    # An empty name is an optional input or output that is left out.
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    # The body of the model's own function, if the node calls one.
    function: "Graph | None" = None
    # The serialised NodeProto, for ONNX's function bodies and reference evaluator.
    proto: bytes = b""
    # The inputs that the file stores in a narrower type than they are held in.
    widened: frozenset[str] = frozenset()
    # Where a random op with a seed is in its series. That goes on from call to call, in all the model's programs.
    series: bg.State | None = None

    @property
    def op(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def __str__(self) -> str:
        return f"{self.op} node {self.name or next(filter(None, self.outputs), '')!r}"

    @property
    def subgraphs(self) -> "list[Graph]":
        return [each for each in self.attributes.values() if isinstance(each, Graph)]

    @property
    def reads(self) -> list[str]:
        """The names of its inputs, and of what its subgraphs use from the graph around them."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]


@dataclass(eq=False)
class Graph:
    """`nodes` may be given in any order. They are sorted, and those that no output needs are dropped."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, OnnxValue]
    nodes: list[Node]
    # The names that it reads but does not define, each with something that reads it.
    captured: dict[str, str] = field(init=False)
    # For each node, the names that nothing after it reads.
    last_reads: dict[Node, list[str]] = field(init=False)

    def __post_init__(self) -> None:
        producers = self._producers()
        defined = {"", *self.inputs, *self.constants, *producers}
        readers = {name: "the graph's output" for name in self.outputs}
        readers |= {name: f"the {node}" for node in reversed(self.nodes) for name in node.reads}
        self.captured = {name: reader for name, reader in readers.items() if name not in defined}

        needed = set(filter(None, self.outputs))
        self.last_reads = {}
        for node in reversed(_in_order(self.nodes, producers)):
            if not needed.isdisjoint(node.outputs):
                node.outputs = [name if name in needed else "" for name in node.outputs]
                self.last_reads[node] = [name for name in dict.fromkeys(node.reads) if name not in needed]
                needed.update(node.reads)
        self.nodes = list(reversed(self.last_reads))
        self.constants = {name: value for name, value in self.constants.items() if name in needed}

    def _producers(self) -> dict[str, Node]:
        given = {*self.inputs, *self.constants}
        producers: dict[str, Node] = {}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if name in producers or name in given:
                    raise bg.FormatError(f"{name!r} is defined twice, the second time by the {node}")
                producers[name] = node
        return producers


def _in_order(nodes: list[Node], producers: dict[str, Node]) -> list[Node]:
    sources = {node: [producers[name] for name in node.reads if name in producers] for node in nodes}
    position = {node: number for number, node in enumerate(nodes)}
    if all(position[source] < position[node] for node in nodes for source in sources[node]):
        return nodes
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise bg.FormatError(f"the graph has a cycle: {' -> '.join(map(str, error.args[1]))}") from None
