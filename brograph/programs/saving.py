"""Writes a program as an artifact."""

import functools
import importlib.metadata
import io
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from brograph.codegen.target import Target, parse_target
from brograph.compiler import driver
from brograph.formats.bgx.container import Writer
from brograph.formats.bgx.manifest import Derived, Form, Manifest, NamedState, NotSavable, Recipe, Value, describe_tree
from brograph.formats.bgx.native import write_code
from brograph.formats.bgx.pieces import covers, rearranges
from brograph.formats.bgx.recipes import write_recipe
from brograph.ir.bodies import nested_nodes
from brograph.ir.buffer import Buffer, Layout, bytes_of
from brograph.ir.graph import Graph
from brograph.ir.lengths import evaluate
from brograph.ir.node import Node
from brograph.ir.primitives.leaves import input_
from brograph.ir.text import parse_graph, print_graph
from brograph.programs.parts import Parts, Pickled
from brograph.runtime.eager import Interpreted
from brograph.runtime.plan import Fold, Plan, Weight
from brograph.system.files import misnamed, replacing
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import reading
from brograph.tensor.entropy import ENTROPY
from brograph.tensor.state import State, read_together
from brograph.tensor.tensor import buffers_of

# A smaller weight may as well be stored twice.
_LARGE_BYTES = 2**16


def save(program: Parts, path: str | os.PathLike[str], target_names: Sequence[str]) -> None:
    if cause := misnamed(path, ".bgx"):
        raise ValueError(cause)
    targets = list(dict.fromkeys(map(parse_target, target_names)))
    with replacing(path) as draft, open(draft, "wb") as file:
        _write_program(file, program, targets)


def pickled(program: Parts) -> Pickled:
    """A program pickles as an artifact, so the process that receives it has nothing to compile."""
    values = zip(program.states, program.initial, read_together(list(program.states.values())), strict=True)
    changed = {key: (initial, present) for key, initial, present in values if initial is not present}
    if program.artifact is not None:
        with reading(program.artifact.content):
            return program.artifact.content[:], changed
    is_eager = isinstance(program.runnable.executable, Interpreted)
    file = io.BytesIO()
    _write_program(file, program, [] if is_eager else [parse_target(program.target)])
    return file.getvalue(), changed


def _write_program(file: IO[bytes], program: Parts, targets: Sequence[Target]) -> None:
    """The states are saved with their present values. The weights are packed for the first target, if there is one."""
    traced = program.runnable.traced
    _require_no_custom_op(traced.graph)
    parameters, results = describe_tree(program.signature.parameters), describe_tree(traced.results)
    states = (*traced.written, *traced.read)
    values = buffers_of(read_together(states))
    written, read = values[: len(traced.written)], values[len(traced.written) :]
    graph, constants = traced.graph, list(traced.constants)
    if targets:
        graph, constants = _without_spent_constants(graph, constants)

    writer = Writer(file)
    graph_section = writer.add(print_graph(graph, sources=True).encode())
    codes = [write_code(writer, graph, target) for target in targets]
    weights = _Weights(read + constants, [plan for _, plan in codes])
    natives = [
        native._replace(recipes=tuple(weights.write_recipes(writer, plan, target)))
        for (native, plan), target in zip(codes, targets, strict=True)
    ]
    numbers = {state: number for number, state in enumerate(states)}
    writer.finish(
        Manifest(
            _release(),
            parameters,
            results,
            graph_section,
            tuple(_write_state(writer, *each) for each in zip(traced.written, written, strict=True)),
            tuple(weights.write_given(writer)),
            tuple(weights.write_derived(writer)),
            tuple(NamedState(key, each.name, numbers[each], each is ENTROPY) for key, each in program.states.items()),
            tuple(natives),
            traced.graph.precision,
            traced.graph.quantize,
        )
    )


def _release() -> str:
    try:
        return importlib.metadata.version("brograph")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _require_no_custom_op(graph: Graph) -> None:
    for node in nested_nodes(graph):
        if node.name == "custom":
            raise NotSavable(f"cannot save or pickle the custom op {node.attributes.label}, which is a Python function")


def _write_state(writer: Writer, state: State, buffer: Buffer) -> Value:
    # An empty cache may be larger than the model.
    is_zero = state is ENTROPY or not np.frombuffer(bytes_of(buffer.borrow()), np.uint8).any()
    return _write_value(writer, buffer, [] if is_zero else [None])


def _write_value(writer: Writer, buffer: Buffer, layouts: Collection[Layout | None]) -> Value:
    forms = []
    for layout in layouts:
        with reading(array := buffer.borrow(layout)):
            forms.append(Form(layout, array.shape, array.dtype, writer.add(array)))
    return Value(buffer.shape, buffer.dtype, tuple(forms))


class _Weights:
    """Decides how each weight of some plans is kept, be it given, and known by its number, or folded."""

    def __init__(self, given: Sequence[Buffer], plans: Sequence[Plan]) -> None:
        self._given = given
        # Those that the first plan to use a weight asks for.
        self._layouts: dict[int | Fold, list[Layout | None]] = {}
        for plan in reversed(plans):
            wanted: dict[int | Fold, list[Layout | None]] = {}
            for weight in plan.weights:
                wanted.setdefault(self._key(plan, weight), []).append(weight.layout)
            self._layouts |= wanted
        parsed = functools.cache(parse_graph)
        self._graphs = {fold: parsed(fold.graph) for plan in plans for fold in plan.folds}
        large = [number for number, buffer in enumerate(given) if buffer.nbytes >= _LARGE_BYTES]
        folds = list(self._graphs)
        self._in_pieces = {n for n in large if n not in self._layouts and covers(folds, n, given[n].shape)}
        # What a recipe makes at load: a large fold that is no weight's piece, and a second layout of a large weight.
        self._remade: set[int | Fold] = {n for n in large if len(self._layouts.get(n, ())) > 1}
        for fold, graph in self._graphs.items():
            (result,) = graph.outputs
            is_piece = rearranges(graph) and not self._in_pieces.isdisjoint(fold.sources)
            if not is_piece and evaluate(result.size, {}) * result.dtype.itemsize >= _LARGE_BYTES:
                self._remade.add(fold)

    def _key(self, plan: Plan, weight: Weight) -> int | Fold:
        return weight.source if weight.source < len(self._given) else plan.folds[weight.source - len(self._given)]

    def write_given(self, writer: Writer) -> Iterator[Value]:
        for number, buffer in enumerate(self._given):
            if number in self._in_pieces:
                yield Value(buffer.shape, buffer.dtype, (), in_pieces=True)
            else:
                yield _write_value(
                    writer, buffer, [None] if number in self._remade else self._layouts.get(number, [None])
                )

    def write_derived(self, writer: Writer) -> Iterator[Derived]:
        for fold in self._graphs:
            if fold not in self._remade:
                buffer = driver.folded(fold, [self._given[source] for source in fold.sources])
                layouts = self._layouts.get(fold, [None])
                yield Derived(
                    *fold, _write_value(writer, buffer, layouts[: 1 if buffer.nbytes >= _LARGE_BYTES else None])
                )

    def write_recipes(self, writer: Writer, plan: Plan, target: Target) -> Iterator[Recipe]:
        # Of a fold in two layouts, the loader makes one from the other.
        folded = {weight.source: weight for weight in plan.weights if weight.source >= len(self._given)}
        for weight in plan.weights:
            if (key := self._key(plan, weight)) not in self._remade:
                continue
            if isinstance(key, Fold):
                if folded[weight.source] == weight:
                    yield write_recipe(writer, weight, self._graphs[key], target)
            elif weight.layout is not None:
                source = input_(name="source0", shape=self._given[key].shape, dtype=self._given[key].dtype)
                yield write_recipe(writer, weight, Graph((source,), (source,)), target)


def _without_spent_constants(graph: Graph, constants: list[Buffer]) -> tuple[Graph, list[Buffer]]:
    """Does now the work on large constants that leaves them unused, such as scaling one or packing its codes.

    Otherwise they would be stored both before and after. States stay as they are, since they can be assigned.
    """
    with uninterrupted():
        from brograph.ir.passes.fold import fold_constants
        from brograph.ir.passes.patterns import find_patterns
        from brograph.ir.passes.quantized import find_quantized_products

    # How quantised weights are packed does not depend on the target.
    patterned = find_patterns(graph)
    packed = find_quantized_products(patterned)
    whole = graph if packed is patterned else packed
    first = len(graph.inputs) - len(constants)
    large = {
        node for node, buffer in zip(graph.inputs[first:], constants, strict=True) if buffer.nbytes >= _LARGE_BYTES
    }
    # These are stored as they are, so what is made of them is not.
    needed = {node for node in graph.inputs[:first] if node.attributes.weight}
    while True:
        arguments = {node: _with_attributes(node, weight=False) for node in needed}
        folded, folds = fold_constants(_with_inputs_replaced(whole, arguments))
        folded = _with_inputs_replaced(folded, {argument: node for node, argument in arguments.items()})
        used = {*folded.outputs, *(node for node in folded.inputs if folded.users[node])}
        if large <= used:
            return graph, constants
        weights = [each for each in zip(graph.inputs[first:], constants, strict=True) if each[0] not in needed]
        if not (twice := used & large & {weights[source][0] for each in folds for source in each.sources}):
            break
        needed |= twice
    results = [
        driver.folded(Fold(print_graph(each.graph), each.sources), [weights[source][1] for source in each.sources])
        for each in folds
    ]
    buffers = zip(folded.inputs[first:], [*constants, *results], strict=True)
    kept = {node: buffer for node, buffer in buffers if node in used}
    # Renamed, since the pass will name what it folds later in the same way.
    named = {node: _with_attributes(node, name=f"constant{number}") for number, node in enumerate(kept)}
    return _with_inputs_replaced(replace(folded, inputs=(*folded.inputs[:first], *kept)), named), list(kept.values())


def _with_attributes(node: Node, **changes: object) -> Node:
    return node.primitive.make((), node.attributes._replace(**changes), node.source)


def _with_inputs_replaced(graph: Graph, new: dict[Node, Node]) -> Graph:
    rewritten = graph.rewritten(lambda node: new.get(node, node))
    return replace(rewritten, inputs=tuple(new.get(node, node) for node in graph.inputs))
