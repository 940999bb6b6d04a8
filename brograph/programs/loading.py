"""Makes a program's parts from an artifact, with its weights where they lie in the file."""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from brograph.codegen.target import parse_target
from brograph.compiler import driver, options
from brograph.formats.bgx.container import Artifact
from brograph.formats.bgx.manifest import Native, Value, restore_tree
from brograph.formats.bgx.native import best_fit, link_plan, misfit
from brograph.formats.bgx.pieces import Piece, put_together
from brograph.formats.bgx.recipes import follow_recipes
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.programs.parts import Parts, Pickled
from brograph.programs.signature import Signature
from brograph.runtime.plan import Fold
from brograph.system.errors import printable
from brograph.system.mapping import aligned
from brograph.tensor.entropy import ENTROPY
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, constant_node
from brograph.transforms.runnable import Runnable
from brograph.transforms.tracing import Traced


def restore(artifact: Artifact, may_compile: bool) -> Parts:
    artifact.verify()
    manifest = artifact.manifest
    native = None if options.EAGER.get() else _chosen_code(artifact, may_compile)
    graph: Graph | Callable[[], Graph]
    if native is None:
        graph, weights = artifact.graph(), mapped_weights(artifact)
        executable = driver.build(graph, weights, specialise=True)
    else:
        code = link_plan(artifact, native, native.plan, native.objects)
        artifact.check_plan(code.plan)
        graph, weights = functools.cache(artifact.graph), mapped_weights(artifact)
        follow_recipes(artifact, native, code.plan, weights)
        executable = driver.with_weights(code, weights)

    buffers = [*(mapped_value(artifact, value) for value in manifest.written), *weights]
    values = [Tensor(constant_node(buffer)) for buffer in buffers[: len(manifest.states)]]
    by_number = {
        each.number: ENTROPY if each.is_entropy else State(values[each.number], name=each.name)
        for each in manifest.states
    }
    states, written = tuple(state for _, state in sorted(by_number.items())), len(manifest.written)
    traced = Traced(
        graph, restore_tree(manifest.results), states[:written], states[written:], tuple(buffers[len(states) :])
    )
    return Parts(
        Signature(restore_tree(manifest.parameters)),
        Runnable(traced, executable, values[written:]),
        {each.key: by_number[each.number] for each in manifest.states},
        [values[each.number] for each in manifest.states],
        native.target if native else options.TARGET.get(),
        artifact if native else None,
    )


def unpickled(state: Pickled) -> Parts:
    content, changed = state
    program = restore(Artifact(aligned(content), "a pickled program"), may_compile=True)
    initial = dict(zip(program.states, program.initial, strict=True))
    for key, (first, present) in changed.items():
        initial[key], program.states[key].value = first, present
    return program._replace(initial=list(initial.values()))


def mapped_weights(artifact: Artifact) -> list[Buffer]:
    """The graph's weights. What was folded from them is kept with them, where a plan will look before computing it."""
    manifest = artifact.manifest
    pieces = [Piece(each.graph, each.sources, mapped_value(artifact, each.value)) for each in manifest.derived]
    weights = [
        Buffer.stored(value.shape, value.dtype, {}, functools.partial(put_together, pieces, number))
        if value.in_pieces
        else mapped_value(artifact, value)
        for number, value in enumerate(manifest.weights)
    ]
    for graph, sources, value in pieces:
        driver.keep_folded(Fold(graph, sources), [weights[source] for source in sources], value)
    return weights


def mapped_value(artifact: Artifact, value: Value) -> Buffer:
    forms = {form.layout: artifact.array(form) for form in value.forms}
    return Buffer.stored(value.shape, value.dtype, forms, np.zeros)


def _chosen_code(artifact: Artifact, may_compile: bool) -> Native | None:
    wanted, natives = parse_target(options.TARGET.get()), artifact.manifest.native
    if native := best_fit(artifact, wanted):
        return native
    reasons = "; ".join(f"{each.target}: {misfit(each, wanted)}" for each in natives)
    cause = f"none of its code fits {wanted.name} ({reasons or 'it has none'})"
    if not may_compile:
        raise artifact.error(f"{cause}, and compile=False forbids compiling its graph")
    if natives:
        advice = "To start quickly, save it again with this release, for this target"
        warnings.warn(printable(f"{artifact.origin}: {cause}, so its graph is compiled. {advice}."), stacklevel=4)
    return None
