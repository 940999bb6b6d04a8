"""The routines that products share: the register tile, and the packing of its right side into panels."""

from dataclasses import dataclass
from typing import Literal

from brograph.codegen.emit.instructions import Instructions
from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Unit
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, estimate

# Each row of a tile takes a general register for its address.
MAX_ROWS = 8
CACHE_LINE = 64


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


def choose_tile(columns: Length, dtype: DType, target: Target) -> Tile:
    """The tile that takes least time over `columns`, counting those that pad the last panel."""

    def time(tile: Tile) -> float:
        loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return -(-estimate(columns) // tile.width) * tile.width * (1 + loads_per_product / 2)

    widths = range(1, 5 if target.registers > 16 else 3)
    tiles = [Tile(dtype, target.lanes(dtype), min((target.registers - n - 1) // n, MAX_ROWS), n) for n in widths]
    return min(tiles, key=time)


def heights_up_to(rows: int) -> list[int]:
    """The tiles that a routine has code for. The last rows take the lowest that holds them."""
    return [*(height for height in (1, 2, 4, 6) if height < rows), rows]


@dataclass(frozen=True)
class Multiply(Unit):
    """Multiplies some rows by one panel."""

    tile: Tile
    # Of the panel, whose 16-bit floats are widened as they are read.
    stored: DType
    # Whether the left side is contiguous along the depth.
    unit_step: bool
    # Whether to fetch the memory that follows the panel, which for packed weights is the next one.
    prefetch: bool
    # Whether the left side's rows, and the segments of its depth, start where two tables say.
    indirect: bool = False
    # Whether the left side has been copied into the order in which it is read.
    in_tiles: bool = False
    # Whether the panel is part of a matrix that was not packed, and has that one's stride.
    in_place: bool = False
    # Whether it also fetches the rows that an epilogue will read and write, which are too far apart for the CPU to.
    has_epilogue: bool = False

    @property
    def declaration(self) -> str:
        more = ", ptr, ptr, i64" if self.indirect else ", i64" if self.in_place else ""
        more += ", ptr, i64" if self.has_epilogue else ""
        return f"declare void @{self.symbol}(ptr, i64, i64, ptr, ptr, i64, i64, i64, i1{more})"

    def source(self, target: Target) -> str:
        tile, math = self.tile, Instructions(target)
        row_bytes = tile.width * self.stored.itemsize
        spills_if_unrolled = target.registers <= 16 and (tile.vectors == 1 or "fma" not in target.features)
        text = render(
            "multiply",
            spec=self,
            tile=tile,
            math=math,
            panel_vector=Type(self.stored, tile.lanes),
            heights=heights_up_to(tile.rows),
            unroll=1 if spills_if_unrolled else 2,
            row_bytes=row_bytes,
            prefetch_offsets=range(0, row_bytes if self.prefetch else 0, CACHE_LINE),
        )
        return text + "\n" + math.definitions()


@dataclass(frozen=True)
class Pack(Unit):
    """Copies up to a tile's width of columns into a panel, whose depth must have room for a multiple of the lanes."""

    tile: Tile
    stored: DType
    # Along which the source is contiguous.
    order: Literal["columns", "depth", "neither"]

    @classmethod
    def for_strides(cls, tile: Tile, stored: DType, depth_stride: Length, column_stride: Length) -> "Pack":
        return cls(tile, stored, "columns" if column_stride == 1 else "depth" if depth_stride == 1 else "neither")

    @property
    def declaration(self) -> str:
        return f"declare void @{self.symbol}(ptr, i64, i64, i64, i64, ptr)"

    def source(self, target: Target) -> str:
        math, lanes = Instructions(target), self.tile.lanes
        text = render(
            "pack", spec=self, tile=self.tile, math=math, source=Type(self.stored, lanes), swaps=_transposition(lanes)
        )
        return text + "\n" + math.definitions()


@dataclass(frozen=True)
class Dots(Unit):
    """Multiplies rows by rows with no packing, which for a few rows would take longer than the products."""

    vector: Type
    stored: DType

    @property
    def declaration(self) -> str:
        return f"declare void @{self.symbol}(ptr, i64, ptr, i64, ptr, i64, i64, i64, i64)"

    def source(self, target: Target) -> str:
        math = Instructions(target)
        return render("dots", spec=self, math=math, swaps=_transposition(self.vector.lanes)) + "\n" + math.definitions()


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
