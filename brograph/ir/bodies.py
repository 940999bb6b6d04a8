"""A graph as an attribute of a node: the body of a loop, or a branch.

Whatever works on bodies calls itself once for each level of nesting, but never along a graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from brograph.ir import lengths
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import PRIMITIVES, Kind, Node, next_serial

Type: TypeAlias = tuple[Shape, DType]


class Body:
    """Compares, hashes and prints by structure. The inputs of a node's bodies, in turn, stand for its last operands."""

    __slots__ = ("_hash", "graph")

    def __init__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.name == "custom":
                raise TypeError(
                    f"the custom_op {node.attributes.label} is a Python function, which cannot run inside scan, cond "
                    "or while_loop: call it outside, or write the loop in Python"
                )
        if graph.requirements or graph.updates:
            raise ValueError("a body has no requirements or updates: they belong to the outermost graph")
        self.graph, self._hash = graph, hash(graph.structure)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Body) and self.graph.structure == other.graph.structure)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Body{self.graph.structure}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.graph,)


def bodies_of(node: Node) -> list[Body]:
    return [value for value in node.attributes if isinstance(value, Body)]


def nested_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of `graph` and of all the bodies in it."""
    graphs = [graph]
    for each in graphs:
        for node in each.nodes:
            yield node
            graphs += [body.graph for body in bodies_of(node)]


def types_of(nodes: Sequence[Node]) -> tuple[Type, ...]:
    return tuple((node.shape, node.dtype) for node in nodes)


def enclose(compute: Callable[[list[Node]], Sequence[Node]], types: Sequence[Type]) -> tuple[Body, list[Node]]:
    """The body that `compute` builds from parameters of these types, and the values that it captures.

    Those are the nodes that were made before the call, and leaves. Their inputs follow the parameters'. All other work
    stays inside even if no parameter leads to it, since a branch that is not taken must not run its checks.
    """
    start = next_serial()
    parameters = [_input(f"parameter{number}", *each) for number, each in enumerate(types)]
    outputs = compute(parameters)
    # Copies, which stay as they are when a tensor is realized.
    copies = {node: _input(node.attributes.name, node.shape, node.dtype) for node in parameters}
    captured: list[Node] = []
    stack = list(outputs)[::-1]
    while stack:
        node = stack.pop()
        if node in copies:
            continue
        if node.serial < start or node.kind is Kind.LEAF:
            copies[node] = _input(f"captured{len(captured)}", node.shape, node.dtype)
            captured.append(node)
        elif waiting := [operand for operand in node.operands if operand not in copies]:
            stack += [node, *waiting[::-1]]
        else:
            copies[node] = _copied(node, copies, {})
    inputs = tuple(copies[node] for node in (*parameters, *captured))
    return Body(Graph(inputs, tuple(copies[node] for node in outputs))), captured


def replay(graph: Graph, operands: Sequence[Node], symbols: Mapping[str, Length] | None = None) -> list[Node]:
    """The outputs of a copy of `graph` that reads `operands`, and in which lengths have the values `symbols`."""
    new = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes[len(new) :]:
        new[node] = _copied(node, new, symbols or {})
    return [new[node] for node in graph.outputs]


def with_inputs(graph: Graph, inputs: Sequence[Node], symbols: Mapping[str, Length] | None = None) -> Graph:
    results = replay(Graph(graph.inputs, graph.results), inputs, symbols)
    count = len(graph.outputs)
    return replace(graph, inputs=tuple(inputs), outputs=tuple(results[:count]), kept=tuple(results[count:]))


def substituted(value: Any, symbols: Mapping[str, Length]) -> Any:
    """An attribute, or a tuple of them, with the symbolic lengths in `symbols` replaced."""
    if isinstance(value, lengths.Sym):
        return lengths.substitute(value, symbols)
    if isinstance(value, tuple):
        items = [substituted(item, symbols) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Body):
        return Body(with_inputs(value.graph, [_copied(node, {}, symbols) for node in value.graph.inputs], symbols))
    return value


def _copied(node: Node, new: Mapping[Node, Node], symbols: Mapping[str, Length]) -> Node:
    attributes, shape = node.attributes, node.shape
    if symbols:
        attributes, shape = substituted((attributes, shape), symbols)
    return Node(
        node.primitive, tuple([new[each] for each in node.operands]), attributes, shape, node.dtype, node.source
    )


def _input(name: str, shape: Shape, dtype: DType) -> Node:
    return PRIMITIVES["input"](name=name, shape=shape, dtype=dtype)
