"""Does 3 x 3 convolutions with fixed weights in Winograd's form, where its fewer multiplications make that faster.

Tiles of the image and the filters are evaluated as polynomials at a few points, multiplied there in one batched product
over the channels, and interpolated back.
"""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.polynomial import polynomial

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.node import Array, Float, Node
from brograph.ir.passes.convolution_costs import SIDES, Sizes, cost_as_product, cost_in_tiles
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.convolutions.tiles import FromTiles, Matrix, from_tiles, to_tiles
from brograph.ir.primitives.products import matmul

# For each size of a tile, the points besides infinity. These lose fewer digits than the integers do.
_POINTS = {
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.25, -0.25, 0.875, -0.875, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


def use_winograd(graph: Graph) -> Graph:
    if not any(node.name == "convolution" for node in graph.nodes):
        return graph
    fixed = fixed_nodes(graph)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        side = _best_side(node) if node.name == "convolution" and node.operands[1] in fixed else None
        node = node.with_operands(tuple([new[operand] for operand in node.operands]))
        return _in_tiles(node, side) if side else node

    return graph.rebuilt(rule)


def _best_side(node: Node) -> int | None:
    if not node.dtype == node.operands[1].dtype == dtypes.float32:
        return None
    sizes = Sizes.of(node)
    return min([None, *SIDES], key=lambda side: cost_in_tiles(sizes, side) if side else cost_as_product(sizes))


def _in_tiles(node: Node, side: int) -> Node:
    image, filters = node.operands
    evaluate_image, evaluate_filter, interpolate = toom_cook(side, 3)
    back = FromTiles(interpolate, node.shape)
    (top, _), (left, _) = node.attributes.pads
    tiles = to_tiles(image, matrix=evaluate_image, step=side, margins=(top, left), grid=back.grid)
    as_image = build.reshape(filters, (1, 3, 3, filters.shape[2] * filters.shape[3]))
    weights = to_tiles(as_image, matrix=evaluate_filter, step=3, margins=(0, 0), grid=(1, 1))
    return from_tiles.make((matmul(tiles, build.reshape(weights, (tiles.shape[0], *filters.shape[2:]))),), back)


@functools.cache
def toom_cook(side: int, taps: int) -> tuple[Matrix, ...]:
    """The matrices for the image, the filters and `side` results. The filters', applied once, has the divisions."""
    points = np.array(_POINTS[side + taps - 1], float)
    others = [polynomial.polyfromroots(np.delete(points, at)) for at in range(len(points))]
    image = np.array([*(np.append(each, 0) for each in others), polynomial.polyfromroots(points)])
    scales = np.array([*map(polynomial.polyval, points, others), 1])

    def powers(count: int) -> Array:
        return np.vstack([polynomial.polyvander(points, count - 1), np.eye(count)[-1]])

    return tuple(
        tuple(tuple(map(Float, row)) for row in matrix)
        for matrix in (image, powers(taps) / scales[:, None], powers(side).T)
    )
