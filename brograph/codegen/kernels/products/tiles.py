"""The routines that products share: the register tile, and the packing of its right side into panels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from brograph.codegen.emit.instructions import Instructions
from brograph.codegen.kernels.products.dots import Dot, choose_dot
from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Unit
from brograph.ir.dtypes import DType, int16
from brograph.ir.lengths import Length, at_most, estimate
from brograph.ir.primitives import shorts
from brograph.ir.primitives.bytes import PAIRED_COLUMNS, PAIRINGS

# Each row of a tile takes a general register for its address.
MAX_ROWS = 8
CACHE_LINE = 64
_FEW_PANELS = 16
# The rows of a plain matrix that are read side by side.
_STREAMS = 8
# The most quads that a multiplication by pairings takes at once.
MAX_PAIRED_DEPTH = 128

# A left side has two strides, or was copied into the order in which tiles read it, or starts where two tables say.
Rows = Literal["rows", "tiles", "indirect"]
# A panel is one of a packed weight, whose next is fetched meanwhile, or was just copied, or is part of a plain matrix.
Panel = Literal["packed", "copied", "in_place"]


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators. With a row of the right side and one broadcast, they fill the registers."""

    dtype: DType
    lanes: int
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def vector(self) -> Type:
        return Type(self.dtype, self.lanes)

    def of(self, dtype: DType) -> "Tile":
        return replace(self, dtype=dtype)

    @property
    def heights(self) -> list[int]:
        """The tiles that a routine has code for. The last rows take the lowest that holds them."""
        return [*(height for height in (1, 2, 4, 6) if height < self.rows), self.rows]


def tallest_tile(vectors: int, dtype: DType, dot: Dot, target: Target) -> Tile:
    return Tile(dtype, dot.lanes, max(min((target.registers - vectors - dot.spare) // vectors, MAX_ROWS), 1), vectors)


def tile_of_width(width: int, dot: Dot, target: Target) -> Tile:
    return tallest_tile(-(-width // dot.lanes), dot.sums, dot, target)


def short_widths(target: Target) -> tuple[int, ...]:
    """The widths of panels for products in shorts, with the fastest first. There are none if floats are as fast."""
    dot = choose_dot(int16, target)
    if dot.macro == "intrinsic":
        return (64, 48, 32) if dot.lanes == 16 else (24, 16)
    # The additions need ports of their own, and Intel has only two for 512 bits.
    return (16,) if dot.macro == "of_shorts" and dot.lanes < 16 else ()


def choose_tile(columns: Length, dot: Dot, target: Target, has_few_rows: bool = False) -> Tile:
    """The tile that takes least time over `columns`, counting those that pad the last panel.

    With few rows, threads share out only the panels, and the last of a few leaves one of them idle.
    """

    def time(tile: Tile) -> float:
        loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        relative = 1 + loads_per_product / 2
        panels = -(-estimate(columns) // tile.width)
        idle = has_few_rows and 1 < panels < _FEW_PANELS and panels % 2
        return (panels + idle) * tile.width * relative

    widths: Iterable[int] = range(1, 5 if target.registers > 16 else 4 if "fma" in target.features else 3)
    tiles = [tallest_tile(vectors, dot.sums, dot, target) for vectors in widths]
    if dot.saturates:
        # The columns share their pairings. The right side stays in memory, and four registers are for the rest.
        widths = [each for each in (1, 2, 3, 4) if _lies_within_pairings(each * dot.lanes, columns)]
        tiles = [Tile(dot.sums, dot.lanes, min((target.registers - 4) // each, MAX_ROWS), each) for each in widths]
    return min(tiles, key=time)


def _lies_within_pairings(width: int, columns: Length) -> bool:
    return PAIRED_COLUMNS % width == 0 or (width < PAIRED_COLUMNS and at_most(columns, width))


class Routine(Unit):
    """A function that kernels call. Its template is its body."""

    @property
    def parameters(self) -> str:
        raise NotImplementedError

    @property
    def declaration(self) -> str:
        return f"declare void @{self.symbol}({self.parameters})"

    def call(self, **arguments: Any) -> str:
        """A call with those of `arguments` that it has parameters for."""
        given = re.sub(r"%(\w+)", lambda parameter: str(arguments[parameter[1]]), self.parameters)
        return f"call void @{self.symbol}({given})"

    def render(self, template: str, target: Target, **values: Any) -> str:
        math = Instructions(target)
        head = f"define void @{self.symbol}({self.parameters}) nounwind {{\nentry:"
        return "\n".join(
            [head, render(template, spec=self, math=math, shorts=shorts, **values), "ret void\n}", math.definitions()]
        )


@dataclass(frozen=True)
class DotRoutine(Routine):
    dot: Dot

    def extras(self, target: Target) -> tuple[str, ...]:
        return tuple(feature for feature in self.dot.features if feature not in target.using(()).features)


@dataclass(frozen=True)
class Multiply(DotRoutine):
    """Multiplies some rows by one panel. Bytes go in quads and shorts in pairs, each one element of the depth."""

    tile: Tile
    left: Rows
    # Whether the left side is contiguous along the depth.
    unit_step: bool
    right: Panel
    # Of the panel, whose 16-bit floats are widened as they are read.
    stored: DType
    # Whether it also fetches the rows that an epilogue will read and write, which are too far apart for the CPU to.
    has_epilogue: bool = False
    # Of each piece of the matrix that the next panel will be copied from, if it is to fetch those meanwhile.
    coming_bytes: int = 0

    @property
    def is_scaled(self) -> bool:
        """Whether the sums are made into floats, with a scale for each row and each column."""
        return self.dot.left == int16

    @property
    def narrowed(self) -> "Multiply":
        """For one vector of the same panel."""
        return replace(self, tile=replace(self.tile, rows=MAX_ROWS, vectors=1), right="in_place")

    @property
    def parameters(self) -> str:
        text = "ptr %left, i64 %row_stride, i64 %step, ptr %panel, ptr %out, i64 %out_stride, i64 %rows, i64 %depth"
        text += ", i1 %accumulate"
        text += ", ptr %row_starts, ptr %segment_starts, i64 %segments" if self.left == "indirect" else ""
        text += ", i64 %panel_stride" if self.right == "in_place" else ""
        text += ", ptr %row_scales, ptr %column_scales" if self.is_scaled else ""
        text += ", ptr %pairings, ptr %spare" if self.dot.saturates else ""
        text += ", ptr %coming, i64 %coming_stride, i64 %coming_count" if self.coming_bytes else ""
        return text + (", ptr %wanted, i64 %wanted_count" if self.has_epilogue else "")

    def source(self, target: Target) -> str:
        tile = self.tile
        row_bytes = tile.width * self.stored.itemsize
        spills_if_unrolled = target.registers <= 16 and (tile.vectors == 1 or "fma" not in target.features)
        return self.render(
            "multiply",
            target,
            step=1 if self.unit_step else tile.rows if self.left == "tiles" else "%step",
            panel_stride="%panel_stride" if self.right == "in_place" else tile.width,
            unroll=1 if spills_if_unrolled else 2,
            row_bytes=row_bytes,
            pairings=PAIRINGS,
            max_paired_depth=MAX_PAIRED_DEPTH,
            prefetch_offsets=range(0, row_bytes if self.right == "packed" else 0, CACHE_LINE),
        )


@dataclass(frozen=True)
class Pack(Routine):
    """Copies up to a tile's width of columns into a panel, whose depth must have room for a multiple of the lanes."""

    tile: Tile
    stored: DType
    # Along which the source is contiguous.
    order: Literal["columns", "depth", "neither"]
    parameters = "ptr %source, i64 %depth_stride, i64 %column_stride, i64 %depth, i64 %columns, ptr %panel"

    @classmethod
    def for_strides(cls, tile: Tile, stored: DType, depth_stride: Length, column_stride: Length) -> "Pack":
        return cls(tile, stored, "columns" if column_stride == 1 else "depth" if depth_stride == 1 else "neither")

    def source(self, target: Target) -> str:
        return self.render("pack", target, swaps=_transposition(self.tile.lanes))


@dataclass(frozen=True)
class Stream(DotRoutine):
    """Multiplies a few rows by a plain matrix where it lies, in less time than packing it would take."""

    stored: DType
    parameters = (
        "ptr %left, i64 %row_stride, i64 %step, ptr %right, i64 %right_stride, ptr %out, i64 %out_stride, i64 %rows, "
        "i64 %columns, i64 %depth, i1 %accumulate"
    )

    def source(self, target: Target) -> str:
        return self.render("stream", target, together=_STREAMS)


@dataclass(frozen=True)
class RowDots(DotRoutine):
    """Multiplies rows by rows with no packing, which for a few rows would take longer than the products."""

    stored: DType
    parameters = (
        "ptr %left, i64 %left_stride, ptr %right, i64 %right_stride, ptr %out, i64 %out_stride, i64 %rows, "
        "i64 %columns, i64 %depth"
    )

    def source(self, target: Target) -> str:
        return self.render("row_dots", target, swaps=_transposition(self.dot.lanes))


def _transposition(lanes: int) -> list[list[tuple[int, int, list[int]]]]:
    """Rounds of shuffles that transpose a square of vectors: for each result, its two sources and its lanes of them.

    Each round swaps the off-diagonal blocks of one size.
    """
    rounds = []
    for block in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        lower = [lanes + lane if lane & block else lane + block for lane in range(lanes)]
        rounds.append([(row & ~block, row | block, lower if row & block else upper) for row in range(lanes)])
    return rounds
