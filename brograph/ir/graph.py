"""A whole graph, and the walks over it. No walk recurses."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from brograph.ir.buffer import Buffer
from brograph.ir.lengths import symbols_of
from brograph.ir.node import Float, Node, blaming, type_text
from brograph.ir.requirements import Requirement, collecting
from brograph.system.errors import CompilerError


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function from `input` nodes to outputs."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    requirements: tuple[Requirement, ...] = ()
    # Output position -> position of the input whose buffer it may take over: a state's new and old value.
    updates: Mapping[int, int] = field(default_factory=dict)
    # What must run though no output has it as an operand: the nodes that define lengths (`ir.scopes`), in order, and
    # checks that a rewrite has cut off.
    kept: tuple[Node, ...] = ()
    # The values of symbolic lengths that it is tuned for.
    typical: tuple[tuple[str, int], ...] = ()
    # The options `matmul_precision` and `quantize` that it was made under.
    precision: str = "highest"
    quantize: str = ""
    # If its products may be in 16-bit integers: the widths of panels that suit the target. The compiler sets it.
    short_widths: tuple[int, ...] = ()

    @property
    def results(self) -> tuple[Node, ...]:
        """All that must be computed."""
        return self.outputs + self.kept

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The inputs, and then all that the results depend on, each after its operands."""
        return in_order(self.inputs + self.definers + self.results)

    @property
    def definers(self) -> tuple[Node, ...]:
        return tuple(filter(defined_by, self.kept))

    @functools.cached_property
    def stages(self) -> dict[Node, int]:
        """For each node, how many definers come before it. It may lean on what is required of their lengths."""
        counts = itertools.accumulate((bool(defined_by(node)) for node in self.nodes), initial=0)
        return dict(zip(self.nodes, counts, strict=False))

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    def rewritten(self, rule: Callable[[Node], Node]) -> "Graph":
        """Applies `rule` once to each node, whose operands have been rewritten already. Dead nodes drop out."""
        return self.rebuilt(lambda node, new: rule(node.with_operands(tuple([new[each] for each in node.operands]))))

    def rebuilt(self, rule: Callable[[Node, Mapping[Node, Node]], Node]) -> "Graph":
        """As `rewritten`, for a rule that takes the original node and what the earlier ones have become."""
        new: dict[Node, Node] = {}
        # What a rewrite needs of lengths follows from what the original needed.
        with collecting():
            for node in self.nodes:
                with blaming(node.source):
                    result = rule(node, new)
                if result.shape != node.shape or result.dtype != node.dtype:
                    raise CompilerError(f"a rewrite turned {node} into {result}")
                new[node] = result
        outputs, kept = (tuple(new[node] for node in nodes) for nodes in (self.outputs, self.kept))
        return self if outputs + kept == self.results else replace(self, outputs=outputs, kept=kept)

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for graphs that compute the same in the same way, wherever they were written."""
        form, _, buffers = outline(self.inputs + self.results)
        counts = len(self.inputs), len(self.outputs)
        tuning = self.typical, self.precision
        return form, tuple(buffers), *counts, self.requirements, tuple(self.updates.items()), tuning


def defined_by(node: Node) -> list[str]:
    """The symbolic lengths that get their values when `node` runs."""
    return [name for length in getattr(node.attributes, "defines", ()) for name in symbols_of(length)]


def outline(roots: Sequence[Node], limit: float = math.inf) -> tuple[Hashable, list[Node], list[Buffer]]:
    """In one quick walk, enough to know a graph again but for its constants' values. Then its nodes, and those values.

    The walk stops short once it has more than `limit` nodes.
    """
    numbers: dict[Node, int] = {}
    form: list[Any] = []
    for root in roots:
        form.append(numbers.setdefault(root, len(numbers)))
    nodes, count = list(numbers), len(numbers)
    buffers: dict[Buffer, int] = {}
    for node in nodes:
        primitive = node.primitive
        if node.operands:
            form.append(primitive)
            if node.attributes:
                form.append(node.attributes)
            for operand in node.operands:
                if operand in numbers:
                    form.append(numbers[operand])
                else:
                    numbers[operand] = count
                    form.append(count)
                    nodes.append(operand)
                    count += 1
            if count > limit:
                break
        elif primitive.name == "constant":
            buffer = node.attributes.buffer
            form += primitive, node.shape, node.dtype, buffer.reusable, buffers.setdefault(buffer, len(buffers))
        elif primitive.name == "full" and type(value := node.attributes.value) is Float:
            form += primitive, value.hex(), node.shape, node.dtype  # A `Float` hashes and compares in Python.
        else:
            form += primitive, node.attributes
    return tuple(form), nodes, list(buffers)


def in_order(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """`roots` and all that they depend on, each after its operands, as far back as the nodes that are `known`."""
    order: list[Node] = []
    placed = dict.fromkeys(known, True)
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        state = placed.get(node)
        if state is None:
            placed[node] = False
            stack.extend([operand for operand in reversed(node.operands) if operand not in placed])
            continue
        stack.pop()
        if not state:
            placed[node] = True
            order.append(node)
    return order


def made_since(serial: int, roots: Iterable[Node]) -> list[Node]:
    """Those of `roots`, and of all that they depend on, that are no older than `serial`. Each is after its operands."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()).serial >= serial and node not in found:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.serial)


def verify(graph: Graph) -> None:
    """Raises `CompilerError` unless every node has the type that its primitive's rule gives it."""
    declared = set(graph.inputs)
    if len(declared) != len(graph.inputs) or any(node.name != "input" for node in declared):
        raise CompilerError("a graph's inputs must be distinct input nodes")
    for node in graph.nodes:
        if node.name == "input" and node not in declared:
            raise CompilerError(f"{node} is not among the graph's inputs")
        try:
            with collecting():
                shape, dtype = node.primitive.infer(node.attributes, *node.operands)
        except (TypeError, ValueError) as error:
            raise CompilerError(f"{node} is ill-formed: {error}") from None
        if (shape, dtype) != (node.shape, node.dtype):
            raise CompilerError(f"{node} should be {type_text(shape, dtype)}")
    for output, source in graph.updates.items():
        if output not in range(len(graph.outputs)) or source not in range(len(graph.inputs)):
            raise CompilerError(f"an update is out of range: there is no output {output} or no input {source}")
        new, old = graph.outputs[output], graph.inputs[source]
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise CompilerError(f"{new} cannot update {old}")
