"""A graph as an attribute of a node: the body of a loop, or a branch.

Whatever works on bodies calls itself once for each level of nesting, but never along a graph.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from brograph.ir import lengths, scopes
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph, defined_by, in_order
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import PRIMITIVES, Kind, Node, blaming, next_serial
from brograph.ir.requirements import Requirement, collecting, require_at_most
from brograph.ir.scopes import Scope

Type: TypeAlias = tuple[Shape, DType]


class Body:
    """Compares, hashes and prints by structure. The inputs of a node's bodies, in turn, stand for its last operands."""

    __slots__ = ("_hash", "graph")

    def __init__(self, graph: Graph) -> None:
        if graph.updates:
            raise ValueError("a body has no updates: they belong to the outermost graph")
        self.graph, self._hash = graph, hash(graph.structure)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Body) and self.graph.structure == other.graph.structure)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Body{self.graph.structure}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.graph,)


class Carries:
    """Which of a loop's carries, or of a branch's results, a transform reaches. Only building the body can tell."""

    class _MoreError(Exception):
        pass

    def __init__(self, marks: Iterable[object]) -> None:
        self.marks = list(map(bool, marks))

    def widen(self, found: Iterable[object]) -> None:
        """To be called with those that a step has reached. If there are new ones, the attempt ends here."""
        marks = [old or bool(new) for old, new in zip(self.marks, found, strict=True)]
        if marks != self.marks:
            self.marks = marks
            raise self._MoreError

    def settled(self, attempt: Callable[[], list[Node]]) -> list[Node]:
        while True:
            with contextlib.suppress(self._MoreError):
                return attempt()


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


def is_sized_apart(node: Node) -> bool:
    """Whether running `node` defines lengths, or checks some, so that what follows cannot be sized before it."""
    graphs = [body.graph for body in bodies_of(node)]
    return bool(defined_by(node)) or any(each.requirements or any(map(is_sized_apart, each.nodes)) for each in graphs)


def resized_positions(loop: Node) -> list[int]:
    """Which carries may change their shapes."""
    _, results, defines = loop.attributes
    return [position for position, (shape, _) in enumerate(results) if any(length in defines for length in shape)]


def mentioned(value: Any) -> set[str]:
    """The symbolic lengths that an attribute, or a tuple of them, takes from outside itself."""
    if isinstance(value, lengths.Sym):
        return lengths.symbols_of(value)
    if isinstance(value, Body):
        graph = value.graph
        used = mentioned((*((node.shape, node.attributes) for node in graph.nodes), *graph.requirements))
        return used.difference(*map(defined_by, graph.nodes))
    if not isinstance(value, tuple):
        return set()
    used = set().union(*[mentioned(item) for item in value if type(item) is not int])
    return used - mentioned(value.defines) if hasattr(value, "defines") else used


def needed_definers(scope: Scope, roots: Sequence[Node], requirements: Iterable[Requirement]) -> list[Node]:
    """Those of the scope whose lengths `roots` or `requirements` come to use, in order."""
    if not scope.definers:
        return []
    reached: set[Node] = set()
    used = mentioned(tuple(requirements))

    def reach(nodes: Sequence[Node]) -> None:
        for node in in_order(nodes, reached):
            reached.add(node)
            used.update(mentioned((node.shape, node.attributes)))

    reach(roots)
    needed = []
    for node in reversed(scope.definers):
        if node in reached or not used.isdisjoint(defined_by(node)):
            needed.append(node)
            reach([node])
    return needed[::-1]


def enclose(
    compute: Callable[[list[Node]], Sequence[Node]], types: Sequence[Type], may_not_run: bool = False
) -> tuple[Body, list[Node]]:
    """The body that `compute` builds from parameters of these types, and the values that it captures.

    Those are the nodes that were made before the call, and leaves. Their inputs follow the parameters'. All other work
    stays inside even if no parameter leads to it, since a branch that is not taken must not run its checks. If it
    `may_not_run` it also keeps all that it requires of lengths, and otherwise what concerns its own.
    """
    start = next_serial()
    parameters = [_input(f"parameter{number}", *each) for number, each in enumerate(types)]
    with scopes.of_body() as scope, collecting() as required:
        outputs = compute(parameters)
    own = {name for node in scope.definers for name in defined_by(node)}
    staying: dict[tuple[Length, Length], Requirement] = {}
    for each in required:
        if may_not_run or not own.isdisjoint(each.symbols):
            staying.setdefault((each.small, each.large), each)
        else:
            require_at_most(*each)
    definers = needed_definers(scope, outputs, staying.values())
    graph, captured = lifted(parameters, outputs, definers, lambda node: node.serial < start)
    return Body(replace(graph, requirements=tuple(staying.values()))), captured


def lifted(
    parameters: list[Node], outputs: Sequence[Node], definers: Sequence[Node], is_outside: Callable[[Node], bool]
) -> tuple[Graph, list[Node]]:
    """A graph of copies, which stay as they are when a tensor is realized, and the nodes that it captures."""
    copies = {node: _input(node.attributes.name, node.shape, node.dtype) for node in parameters}
    captured: list[Node] = []
    stack = [*definers, *outputs][::-1]
    while stack:
        node = stack.pop()
        if node in copies:
            continue
        if node.kind is Kind.LEAF or is_outside(node):
            copies[node] = _input(f"captured{len(captured)}", node.shape, node.dtype)
            captured.append(node)
        elif waiting := [operand for operand in node.operands if operand not in copies]:
            stack += [node, *waiting[::-1]]
        else:
            copies[node] = _copied(node, copies, {})
    inputs, results, kept = (
        tuple(map(copies.__getitem__, each)) for each in (parameters + captured, outputs, definers)
    )
    return Graph(inputs, results, kept=kept), captured


def replay(graph: Graph, operands: Sequence[Node], symbols: Mapping[str, Length] | None = None) -> list[Node]:
    """The outputs of a copy of `graph` that reads `operands`, and in which lengths have the values `symbols`.

    What it defines and requires of lengths goes to the function or body that is being traced.
    """
    copy = with_inputs(graph, operands, symbols)
    for requirement in copy.requirements:
        require_at_most(*requirement)
    if copy.definers:
        scope = scopes.current()
        assert scope is not None, "only a function or a body can define lengths"
        scope.definers += copy.definers
    return list(copy.outputs)


def with_inputs(graph: Graph, inputs: Sequence[Node], symbols: Mapping[str, Length] | None = None) -> Graph:
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes[len(new) :]:
        new[node] = _copied(node, new, symbols or {})
    outputs, kept = (tuple(new[node] for node in nodes) for nodes in (graph.outputs, graph.kept))
    with collecting() as required, blaming(None):
        for requirement in graph.requirements:
            require_at_most(*substituted(requirement, symbols or {}))
    return replace(graph, inputs=tuple(inputs), outputs=outputs, requirements=tuple(required), kept=kept)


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
