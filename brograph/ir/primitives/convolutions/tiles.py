"""The two ends of Winograd's convolution: `matrix @ tile @ matrix.T` for the square tiles of a channels-last image.

Only a pass makes these, after gradients have been taken.
"""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, ceil_div
from brograph.ir.node import Array, Float, Kind, Node, Primitive
from brograph.ir.primitives.rules import expect, expect_dtype
from brograph.ir.requirements import require_at_most

Matrix = tuple[tuple[Float, ...], ...]


class ToTiles(NamedTuple):
    matrix: Matrix
    # Tile (i, j) starts at pixel (i * step - margins[0], j * step - margins[1]). Outside the image there are zeros.
    step: int
    margins: tuple[int, int]
    grid: tuple[Length, Length]


class FromTiles(NamedTuple):
    matrix: Matrix
    # Of the image. The last tiles may reach beyond it.
    shape: Shape

    @property
    def grid(self) -> tuple[Length, Length]:
        return ceil_div(self.shape[1], len(self.matrix)), ceil_div(self.shape[2], len(self.matrix))


def _expect_matrix(name: str, matrix: Matrix, operand: Node) -> None:
    widths = set(map(len, matrix))
    expect(len(widths) == 1 and 0 not in widths, name, "needs a matrix with rows of one length", operand)


def _to_tiles_type(attributes: ToTiles, image: Node) -> tuple[Shape, DType]:
    expect_dtype("to_tiles", dtypes.WIDE_FLOATS, image)
    expect(image.ndim == 4, "to_tiles", "needs (batch, height, width, channels)", image)
    _expect_matrix("to_tiles", attributes.matrix, image)
    size = len(attributes.matrix[0])
    touches = 1 <= attributes.step <= size and min(attributes.margins) >= 0
    expect(touches, "to_tiles", f"needs a step from 1 to {size}, and no negative margin", image)
    down, across = attributes.grid
    require_at_most(0, down, "to_tiles: the grid cannot be negative")
    require_at_most(0, across, "to_tiles: the grid cannot be negative")
    return (len(attributes.matrix) ** 2, image.shape[0] * down * across, image.shape[3]), image.dtype


def _to_tiles(attributes: Any, image: Array) -> Array:
    matrix = np.array(attributes.matrix)
    size, step = matrix.shape[1], attributes.step
    spans = [count * step + size for count in attributes.grid]
    pads = [(min(margin, span), span) for margin, span in zip(attributes.margins, spans, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), *pads, (0, 0)]), (size, size), (1, 2))
    tiles = every[:, ::step, ::step][:, : attributes.grid[0], : attributes.grid[1]]
    result = np.moveaxis(matrix @ tiles @ matrix.T, (4, 5), (0, 1))
    return result.reshape(len(matrix) ** 2, np.prod(tiles.shape[:3]), image.shape[3])


def _from_tiles_type(attributes: FromTiles, tiles: Node) -> tuple[Shape, DType]:
    expect_dtype("from_tiles", dtypes.WIDE_FLOATS, tiles)
    expect(len(attributes.shape) == 4, "from_tiles", "gives (batch, height, width, channels)", tiles)
    _expect_matrix("from_tiles", attributes.matrix, tiles)
    (batch, *_, channels), (down, across) = attributes.shape, attributes.grid
    wanted = (len(attributes.matrix[0]) ** 2, batch * down * across, channels)
    expect(tiles.shape == wanted, "from_tiles", f"needs {wanted}", tiles)
    return attributes.shape, tiles.dtype


def _from_tiles(attributes: Any, tiles: Array) -> Array:
    matrix = np.array(attributes.matrix)
    (side, size), (batch, height, width, channels), (down, across) = matrix.shape, attributes.shape, attributes.grid
    squares = np.moveaxis(tiles.reshape(size, size, batch, down, across, channels), (0, 1), (4, 5))
    image = (matrix @ squares @ matrix.T).transpose(0, 1, 4, 2, 5, 3)
    return image.reshape(batch, down * side, across * side, channels)[:, :height, :width]


_SAMPLE = tuple(tuple(map(Float, row)) for row in [(1, 0, -0.5), (0.25, 1, 1)])

# (batch, height, width, channels) -> (cells of a transformed tile, tiles, channels)
to_tiles: Primitive = Primitive(
    "to_tiles",
    Kind.KERNEL,
    _to_tiles_type,
    _to_tiles,
    ToTiles,
    lambda draw: [to_tiles(draw((2, 5, 4, 19)), matrix=_SAMPLE, step=2, margins=(1, 0), grid=(3, 2))],
    growth=8,  # A 3 x 3 filter, which may be of 16-bit floats, becomes a tile of up to 6 x 6.
)
# The other way, with transformed tiles laid side by side.
from_tiles: Primitive = Primitive(
    "from_tiles",
    Kind.KERNEL,
    _from_tiles_type,
    _from_tiles,
    FromTiles,
    lambda draw: [from_tiles(draw((9, 12, 19)), matrix=_SAMPLE, shape=(2, 5, 4, 19))],
    has_epilogue=True,
)
