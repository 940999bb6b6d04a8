"""Does 3 x 3 convolutions in Winograd's form, where its fewer multiplications make that faster.

Tiles of the image and the filters are evaluated as polynomials at a few points, multiplied there in one batched product
over the channels, and interpolated back. For a volume, that product is a convolution along the planes.
"""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.polynomial import polynomial

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.lengths import Shape, product
from brograph.ir.node import Array, Float, Node
from brograph.ir.passes.convolution_costs import SIDES, Sizes, cost_as_product, cost_in_tiles
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.convolutions.tiles import FromTiles, Matrix, from_tiles, to_tiles
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.products import matmul
from brograph.ir.sliding import padded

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
        side = _best_side(node, node.operands[1] in fixed) if node.name == "convolution" else None
        node = node.with_operands(tuple([new[operand] for operand in node.operands]))
        return _in_tiles(node, side) if side else node

    return graph.rebuilt(rule)


def _best_side(node: Node, is_fixed: bool) -> int | None:
    if not node.dtype == node.operands[1].dtype == dtypes.float32 or node.ndim > 5:
        return None
    sizes = Sizes.of(node)
    return min(
        [None, *SIDES], key=lambda side: cost_in_tiles(sizes, side, is_fixed) if side else cost_as_product(sizes)
    )


def _in_tiles(node: Node, side: int) -> Node:
    image, filters = node.operands
    evaluate_image, evaluate_filter, interpolate = toom_cook(side, 3)
    *through, down, across = node.attributes.slides(filters)
    image = padded(image, 1, through)
    back = FromTiles(interpolate, _as_images(node.shape))
    margins = (down.before, across.before)
    images = build.reshape(image, _as_images(image.shape))
    tiles = to_tiles(images, matrix=evaluate_image, step=side, margins=margins, grid=back.grid)
    cells, planes, (inputs, outputs) = tiles.shape[0], product(filters.shape[:-4]), filters.shape[-2:]
    if through:
        by_plane = build.reshape(tiles, (cells, *image.shape[:2], product(back.grid), inputs))
        taps = build.move_axis(patches(by_plane, 2, [through[0]._replace(before=0, after=0)]), 3, 4)
        tiles = build.reshape(taps, (cells, product(taps.shape[1:4]), planes * inputs))
    as_images = build.reshape(filters, (planes, 3, 3, inputs * outputs))
    weights = to_tiles(as_images, matrix=evaluate_filter, step=3, margins=(0, 0), grid=(1, 1))
    products = matmul(tiles, build.reshape(weights, (cells, planes * inputs, outputs)))
    return build.reshape(from_tiles.make((products,), back), node.shape)


def _as_images(shape: Shape) -> Shape:
    return (product(shape[:-3]), *shape[-3:])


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
