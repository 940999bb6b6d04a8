"""Weights that are computed at load from others that the file holds, so that it holds nothing twice.

Their code is in the file, and writes each in the layout that the plan reads.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from brograph.codegen.target import Target
from brograph.compiler import driver, options
from brograph.formats.bgx.container import Artifact, Writer
from brograph.formats.bgx.manifest import Native, Recipe
from brograph.formats.bgx.native import link_plan, plan_codec
from brograph.ir import build
from brograph.ir.buffer import Buffer, Panels
from brograph.ir.graph import Graph
from brograph.ir.interpret import bind_lengths
from brograph.ir.node import Node
from brograph.runtime.compiled import Compiled
from brograph.runtime.counters import Counters
from brograph.runtime.plan import Plan, Weight
from brograph.system.mapping import evict_if_mapped, reading


def write_recipe(writer: Writer, weight: Weight, graph: Graph, target: Target) -> Recipe:
    """`graph` gives the weight in row-major order."""
    (result,) = graph.outputs
    packed = result if weight.layout is None else _in_panels(result, weight.layout)
    plan, objects, _ = driver.ahead_of_time(replace(graph, outputs=(packed,)), target)
    code = writer.add(plan_codec().write(plan)), tuple(map(writer.add, objects))
    return Recipe(weight.source, weight.layout, bind_lengths(result.shape, {}), *code)


def _in_panels(matrix: Node, layout: Panels) -> Node:
    """`Panels.pack` as a graph."""
    *batch, panels, depth, width = layout.packed_shape(bind_lengths(matrix.shape, {}))
    source, count = build.transpose(matrix) if layout.transposed else matrix, len(batch)
    padded = build.pad(source, count + 1, 0, panels * width - source.shape[-1])
    return build.permute(
        build.reshape(padded, (*batch, depth, panels, width)), (*range(count), count + 1, count, count + 2)
    )


def follow_recipes(artifact: Artifact, native: Native, plan: Plan, weights: Sequence[Buffer]) -> None:
    """Keeps each result with the given `weights`, where the plan will look for it."""
    # The layers of a model repeat, and so does this code.
    linked = functools.cache(functools.partial(link_plan, artifact, native))
    # The largest goes first, so that all work in one arena. Fresh pages cost more than the arithmetic.
    for recipe in sorted(native.recipes, key=lambda recipe: -math.prod(recipe.shape)):
        fold = plan.folds[recipe.source - len(weights)] if recipe.source >= len(weights) else None
        sources = [weights[source] for source in (fold.sources if fold else [recipe.source])]
        arrays = [source.borrow() for source in sources]
        compiled = Compiled(linked(recipe.plan, recipe.objects), [], driver.folded, Counters())
        with reading(*arrays):
            (array,) = compiled.bind({}).run(arrays, options.THREADS.get())
        for each in arrays:
            evict_if_mapped(each)
        if fold is None:
            assert recipe.layout is not None
            sources[0].packed[recipe.layout] = array
        else:
            driver.keep_folded(fold, sources, Buffer.stored(recipe.shape, array.dtype, {recipe.layout: array}))
