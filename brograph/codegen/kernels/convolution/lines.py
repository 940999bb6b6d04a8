"""The routines that the channels-first convolution applies to lines in its scratch memory.

All work in whole vectors, so each line must have room for one more.
"""

from dataclasses import dataclass

from brograph.codegen.kernels.convolution.transforms import terms_of
from brograph.codegen.kernels.products.tiles import CACHE_LINE, DotRoutine, Routine, Tile
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.ir.primitives.convolutions.tiles import Matrix

# What is fetched ahead is listed in pieces of this size.
FETCHED_BYTES = 4 * CACHE_LINE
# Numbers of planes whose vectors are shuffled in registers.
_SHUFFLED_WAYS = (2, 4, 8)


@dataclass(frozen=True)
class Correlate(DotRoutine):
    """Multiplies bundles of filters by staged lines."""

    tile: Tile
    parameters = (
        "ptr %weights, i64 %bundle_stride, i64 %outputs, ptr %offsets, i64 %depth, ptr %staged, i64 %pitch, "
        "ptr %sums, i64 %sums_pitch, i64 %sums_stride, i64 %count, i1 %accumulate, "
        "ptr %wanted, i64 %wanted_count, ptr %fetched, i64 %pace"
    )

    def source(self, target: Target) -> str:
        return self.render(
            "correlate",
            target,
            half=-(-self.tile.vectors // 2),
            fetched_offsets=range(0, FETCHED_BYTES, CACHE_LINE),
        )


@dataclass(frozen=True)
class Shuffle(Routine):
    """Deals a line out to `ways` planes of `count` values, `run` values at a time, or weaves it from them."""

    vector: Type
    ways: int
    run: int
    # How many of the planes are written, or None if the line is.
    dealt: int | None
    parameters = "ptr %whole, ptr %planes, i64 %stride, i64 %count"

    def source(self, target: Target) -> str:
        lanes, run = self.vector.lanes, self.run
        # The lanes of two vectors, with their even runs first.
        order = sorted(range(2 * lanes), key=lambda lane: lane // run % 2)
        order = order if self.dealt else list(map(order.index, range(2 * lanes)))
        return self.render(
            "shuffle",
            target,
            rounds=self.ways.bit_length() - 1 if self.ways in _SHUFFLED_WAYS and lanes % run == 0 else 0,
            halves=(order[:lanes], order[lanes:]),
            piece=Type(self.vector.dtype, min(1 << (run - 1).bit_length(), lanes)),
        )


@dataclass(frozen=True)
class Combine(Routine):
    """Multiplies planes by a matrix. Column `j` takes plane `j % ways`, from `j // ways * run` places further on."""

    vector: Type
    matrix: Matrix
    ways: int
    run: int
    parameters = "ptr %given, ptr %made, i64 %stride, i64 %count"

    def source(self, target: Target) -> str:
        return self.render("combine", target, terms=terms_of(self.matrix))
