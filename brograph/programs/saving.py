"""Writes a program as an artifact."""

import importlib.metadata
import io
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from brograph.codegen.target import Target, parse_target
from brograph.compiler import driver
from brograph.formats.bgx.container import Writer
from brograph.formats.bgx.manifest import Derived, Form, Manifest, NamedState, NotSavable, Value, describe_tree
from brograph.formats.bgx.native import write_code
from brograph.formats.bgx.pieces import Piece, covers
from brograph.ir.buffer import Buffer, Layout, bytes_of
from brograph.ir.graph import Graph
from brograph.ir.node import Node
from brograph.ir.text import print_graph
from brograph.programs.parts import Parts, Pickled
from brograph.runtime.eager import Interpreted
from brograph.runtime.plan import Fold, Plan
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
    numbers = {state: number for number, state in enumerate(states)}
    writer.finish(
        Manifest(
            _release(),
            parameters,
            results,
            graph_section,
            tuple(_write_state(writer, *each) for each in zip(traced.written, written, strict=True)),
            *_write_weights(writer, read + constants, [plan for _, plan in codes]),
            tuple(NamedState(key, each.name, numbers[each], each is ENTROPY) for key, each in program.states.items()),
            tuple(native for native, _ in codes),
        )
    )


def _release() -> str:
    try:
        return importlib.metadata.version("brograph")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _require_no_custom_op(graph: Graph) -> None:
    for node in graph.nodes:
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


def _write_weights(
    writer: Writer, weights: Sequence[Buffer], plans: Sequence[Plan]
) -> tuple[tuple[Value, ...], tuple[Derived, ...]]:
    """Each weight, given or folded, in the layouts that the first plan to use it asks for."""
    layouts: dict[int | Fold, list[Layout | None]] = {}
    for plan in reversed(plans):
        keys: list[int | Fold] = [*range(len(weights)), *plan.folds]
        wanted: dict[int | Fold, list[Layout | None]] = {}
        for weight in plan.weights:
            wanted.setdefault(keys[weight.source], []).append(weight.layout)
        layouts |= wanted
    folds = list(dict.fromkeys(fold for plan in plans for fold in plan.folds))
    pieces = [Piece(*fold, driver.folded(fold, [weights[source] for source in fold.sources])) for fold in folds]

    given = []
    for number, buffer in enumerate(weights):
        if number not in layouts and buffer.nbytes >= _LARGE_BYTES and covers(pieces, number, buffer.shape):
            given.append(Value(buffer.shape, buffer.dtype, (), in_pieces=True))
        else:
            given.append(_write_value(writer, buffer, layouts.get(number, [None])))
    derived = [
        Derived(*fold, _write_value(writer, piece.value, layouts.get(fold, [None])))
        for fold, piece in zip(folds, pieces, strict=True)
    ]
    return tuple(given), tuple(derived)


def _without_spent_constants(graph: Graph, constants: list[Buffer]) -> tuple[Graph, list[Buffer]]:
    """Does now what the function itself does to large constants, such as scaling one, where that leaves them unused.

    Otherwise they would be stored both before and after. States stay as they are, since they can be assigned.
    """
    with uninterrupted():
        from brograph.ir.passes.fold import fold_constants

    first = len(graph.inputs) - len(constants)
    states = {node: _with_attributes(node, weight=False) for node in graph.inputs[:first] if node.attributes.weight}
    folded, folds = fold_constants(_with_inputs_replaced(graph, states))
    folded = _with_inputs_replaced(folded, {argument: state for state, argument in states.items()})
    used = {*folded.outputs, *(node for node in folded.inputs if folded.users[node])}
    pairs = zip(graph.inputs[first:], constants, strict=True)
    if not any(node not in used and buffer.nbytes >= _LARGE_BYTES for node, buffer in pairs):
        return graph, constants
    results = [
        driver.folded(Fold(print_graph(each.graph), each.sources), [constants[source] for source in each.sources])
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
