"""Does 3 x 3 and 2 x 2 convolutions in Winograd's form, where its fewer multiplications make that faster.

Tiles of the image and the filters are evaluated as polynomials at a few points, multiplied there in one batched product
over the channels, and interpolated back. For a volume, that product is a convolution along the planes.
The phases of a transposed convolution are often of 2 x 2.
"""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.polynomial import polynomial

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.lengths import Shape, product
from brograph.ir.node import Array, Float, Node
from brograph.ir.passes.convolution_costs import Sizes, cost_as_product, cost_in_tiles, tile_sides
from brograph.ir.passes.convolutions import CONVOLUTIONS
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.primitives.convolutions.convolution import convolve, slides_of
from brograph.ir.primitives.convolutions.phases import by_phases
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
    if not any(node.name in CONVOLUTIONS for node in graph.nodes):
        return graph
    fixed = fixed_nodes(graph)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        result = node.with_operands(tuple([new[operand] for operand in node.operands]))
        if node.name not in CONVOLUTIONS or not node.dtype == node.operands[1].dtype == dtypes.float32:
            return result
        (x, weight), is_fixed = result.operands, node.operands[1] in fixed
        if node.name == "convolution":
            return _cheapest(result, is_fixed)
        slides, (*_, groups, lengths) = slides_of(node.attributes, weight), node.attributes
        return by_phases(x, weight, slides, groups, lengths, lambda *phase: _cheapest(convolve(*phase), is_fixed))

    return graph.rebuilt(rule)


def _cheapest(node: Node, is_fixed: bool) -> Node:
    sizes = Sizes.of(node)
    costs = {side: cost_in_tiles(sizes, side, is_fixed) for side in tile_sides(sizes) if node.ndim <= 5}
    side = min(costs, key=costs.__getitem__, default=None)
    return _in_tiles(node, side) if side and costs[side] < cost_as_product(sizes) else node


def _in_tiles(node: Node, side: int) -> Node:
    image, filters = node.operands
    *through, down, across = node.attributes.slides(filters)
    evaluate_image, evaluate_filter, interpolate = toom_cook(side, down.size)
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
    as_images = build.reshape(filters, (planes, down.size, down.size, inputs * outputs))
    weights = to_tiles(as_images, matrix=evaluate_filter, step=down.size, margins=(0, 0), grid=(1, 1))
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
