"""Does 3 x 3 convolutions with fixed weights in Winograd's form, where its fewer multiplications make that faster.

Tiles of the image and the filters are evaluated as polynomials at a few points, multiplied there in one batched product
over the channels, and interpolated back.
"""

import functools

import numpy as np
from numpy.polynomial import polynomial

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.lengths import estimate
from brograph.ir.node import Array, Float, Node
from brograph.ir.primitives.convolutions.tiles import FromTiles, Matrix, from_tiles, to_tiles
from brograph.ir.primitives.products import matmul

# For each side of a tile of results, the points besides infinity. These lose fewer digits than the integers do.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In multiply-adds that take as long: reading a weight from memory, and moving one value through a transform.
_WEIGHT_COST = 14
_TRANSFORM_COST = 32


def use_winograd(graph: Graph) -> Graph:
    if not any(node.name == "convolution" for node in graph.nodes):
        return graph
    fixed: set[Node] = set()

    def rule(node: Node) -> Node:
        if node.attributes.weight if node.name == "input" else fixed.issuperset(node.operands):
            fixed.add(node)
        elif node.name == "convolution" and node.operands[1] in fixed and (side := _best_side(node)):
            return _in_tiles(node, side)
        return node

    return graph.rewritten(rule)


def _best_side(node: Node) -> int | None:
    options, filters = node.attributes, node.operands[1]
    is_plain = options.strides == options.dilations == (1, 1) and options.groups == 1 and filters.shape[:2] == (3, 3)
    if not is_plain or not node.dtype == filters.dtype == dtypes.float32:
        return None
    height, width, made = map(estimate, node.shape[1:])
    # A batch that is left open is most often one image, for which reading larger weights is not repaid.
    batch = node.shape[0] if isinstance(node.shape[0], int) else 1
    given = estimate(filters.shape[2])

    def cost(side: int | None) -> int:
        if side is None:
            return 9 * given * made * max(batch * height * width, _WEIGHT_COST)
        tiles = batch * -(-height // side) * -(-width // side)
        return (side + 2) ** 2 * (given * made * max(tiles, _WEIGHT_COST) + tiles * (given + made) * _TRANSFORM_COST)

    return min([None, *_POINTS], key=cost)


def _in_tiles(node: Node, side: int) -> Node:
    image, filters = node.operands
    evaluate_image, evaluate_filter, interpolate = _matrices(side)
    back = FromTiles(interpolate, node.shape)
    (top, _), (left, _) = node.attributes.pads
    tiles = to_tiles(image, matrix=evaluate_image, step=side, margins=(top, left), grid=back.grid)
    as_image = build.reshape(filters, (1, 3, 3, filters.shape[2] * filters.shape[3]))
    weights = to_tiles(as_image, matrix=evaluate_filter, step=3, margins=(0, 0), grid=(1, 1))
    return from_tiles.make((matmul(tiles, build.reshape(weights, (tiles.shape[0], *filters.shape[2:]))),), back)


@functools.cache
def _matrices(side: int) -> tuple[Matrix, ...]:
    """Toom and Cook's construction, with the divisions in the filters' matrix, which is applied only once."""
    points = np.array(_POINTS[side], float)
    others = [polynomial.polyfromroots(np.delete(points, at)) for at in range(len(points))]
    image = np.array([*(np.append(each, 0) for each in others), polynomial.polyfromroots(points)])
    scales = np.array([*map(polynomial.polyval, points, others), 1])

    def powers(count: int) -> Array:
        return np.vstack([polynomial.polyvander(points, count - 1), np.eye(count)[-1]])

    return tuple(
        tuple(tuple(map(Float, row)) for row in matrix)
        for matrix in (image, powers(3) / scales[:, None], powers(side).T)
    )
