"""Rewrites the convolutions whose shapes suit no kernel as others that do."""

import math
from collections.abc import Mapping

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.lengths import estimate
from brograph.ir.node import Node, elementwise
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.convolutions.convolution import convolve
from brograph.ir.sliding import Slide

CONVOLUTIONS = ("convolution", "transposed_convolution")
# So few outputs share too few loads to keep the multipliers busy.
_FEW_OUTPUTS = 2
# Summing the taps afterwards takes one part in so many, or less.
_INPUTS_FOR_A_TAP = 8


def shape_convolutions(graph: Graph) -> Graph:
    if any(map(_is_upright, graph.nodes)):
        graph = graph.rewritten(lambda node: _as_line(node) if _is_upright(node) else node)
    if not any(map(_has_few_outputs, graph.nodes)):
        return graph
    fixed = fixed_nodes(graph)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        result = node.with_operands(tuple([new[operand] for operand in node.operands]))
        return _by_taps(result) if _has_few_outputs(node) and node.operands[1] in fixed else result

    return graph.rebuilt(rule)


def _is_upright(node: Node) -> bool:
    """Whether it convolves a signal as an image one pixel wide, as TensorFlow's exporters write it."""
    if node.name != "convolution" or node.ndim != 4 or node.shape[1] == 1:
        return False
    return node.operands[0].shape[2] == node.operands[1].shape[1] == 1 and node.attributes.pads[1] == (0, 0)


def _as_line(node: Node) -> Node:
    (x, weight), (down, _) = node.operands, node.attributes.slides(node.operands[1])
    line, filters = (
        build.reshape(x, x.shape[:2] + x.shape[3:]),
        build.reshape(weight, weight.shape[:1] + weight.shape[2:]),
    )
    return build.reshape(convolve(line, filters, [down], node.attributes.groups), node.shape)


def _has_few_outputs(node: Node) -> bool:
    if node.name not in CONVOLUTIONS or node.attributes.groups > 1 or node.ndim > 4:
        return False
    x, weight = node.operands
    if not all(isinstance(length, int) for length in weight.shape):
        return False
    # A stride would leave most of the products unused.
    is_dense = node.name == "transposed_convolution" or set(node.attributes.strides) == {1}
    taps = math.prod(map(estimate, weight.shape[:-2]))
    return (
        is_dense
        and 1 <= estimate(node.shape[-1]) <= _FEW_OUTPUTS
        and 1 < taps <= estimate(x.shape[-1]) // _INPUTS_FOR_A_TAP
    )


def _by_taps(node: Node) -> Node:
    """Each tap of each output is first a channel of its own, which a filter of a single 1 then moves into place."""
    (x, weight), outputs = node.operands, estimate(node.shape[-1])
    kernel, is_transposed = weight.shape[:-2], node.name == "transposed_convolution"
    taps = math.prod(map(estimate, kernel))
    by_tap = build.reshape(weight, (taps, *weight.shape[-2:]))
    matrix = build.permute(by_tap, (2, 1, 0) if is_transposed else (1, 2, 0))
    pointwise = build.reshape(matrix, (*(1,) * len(kernel), x.shape[-1], outputs * taps))
    products = convolve(x, pointwise, [Slide(1)] * len(kernel), 1)
    is_own = elementwise("equal", build.positions((taps, taps), 0), build.positions((taps, taps), 1))
    ones = build.convert(is_own, weight.dtype)
    if is_transposed:
        filters = build.broadcast(build.reshape(ones, (taps, 1, taps)), (taps, outputs, taps))
        filters = build.reshape(filters, (*kernel, 1, outputs * taps))
    else:
        filters = build.broadcast(build.reshape(ones, (*kernel, taps, 1)), (*kernel, taps, outputs))
    return node.primitive.make((products, filters), node.attributes._replace(groups=outputs))
