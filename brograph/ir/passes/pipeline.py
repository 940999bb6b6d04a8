"""The order of the passes."""

from collections.abc import Callable, Iterator

from brograph.ir.graph import Graph
from brograph.ir.lengths import typically
from brograph.ir.passes.buffers import own_buffers
from brograph.ir.passes.carries import drop_dead_carries
from brograph.ir.passes.common import merge_common
from brograph.ir.passes.convolutions import shape_convolutions
from brograph.ir.passes.decompose import decompose
from brograph.ir.passes.equalities import use_equalities
from brograph.ir.passes.fold import Folded, fold_constants
from brograph.ir.passes.key_parts import split_keys
from brograph.ir.passes.layout import choose_layouts
from brograph.ir.passes.norms import defer_norms
from brograph.ir.passes.patterns import find_patterns
from brograph.ir.passes.planes import use_planes
from brograph.ir.passes.products import shape_products
from brograph.ir.passes.quantized import find_quantized_products
from brograph.ir.passes.reductions import split_reductions
from brograph.ir.passes.short_runs import separate_short_runs
from brograph.ir.passes.shorts import use_shorts
from brograph.ir.passes.simplify import simplify
from brograph.ir.passes.winograd import use_winograd

# The passes from graph to graph. Each gives a new graph, and `fold` also the weights that it took out.
PASSES: dict[str, Callable[[Graph], Graph | tuple[Graph, list[Folded]]]] = {
    # First, so that every other pass sees the numbers.
    "equalities": use_equalities,
    # These look for whole composites: softmax, and convolution.
    "patterns": find_patterns,
    # After `patterns`, which knows only plain products, and before those that take convolutions to be of floats.
    "quantized": find_quantized_products,
    "norms": defer_norms,
    "convolutions": shape_convolutions,
    "planes": use_planes,
    "winograd": use_winograd,
    # Early, so that the other passes need not know composites.
    "decompose": decompose,
    # Scans and branches are loops by now.
    "carries": drop_dead_carries,
    # Before `simplify` turns the permutations that move only axes of length 1 into reshapes.
    "layout": choose_layouts,
    # Makes equal what was only written differently...
    "simplify": simplify,
    # ...for this to find. The passes that follow count a node's users.
    "common": merge_common,
    "products": shape_products,
    "keys": split_keys,
    "short_runs": separate_short_runs,
    "reductions": split_reductions,
    # When products have their final shapes, and before `fold`, which rounds their weights once.
    "shorts": use_shorts,
    # After `products`, whose slices of weights are worth folding.
    "fold": fold_constants,
    # Last, because its copies must be neither merged nor folded.
    "buffers": own_buffers,
}


def after_each_pass(graph: Graph) -> Iterator[tuple[str, Graph, list[Folded]]]:
    """Each pass's name and result, with the weights that have been folded so far."""
    folded: list[Folded] = []
    for name, apply in PASSES.items():
        with typically(graph.typical):
            result = apply(graph)
        graph, folded = (result, folded) if isinstance(result, Graph) else result
        yield name, graph, folded
