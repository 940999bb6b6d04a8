"""Rounds rows, or the columns of a panel, as `ir/primitives/shorts.py` defines it."""

from dataclasses import dataclass

from brograph.codegen.kernels.products.tiles import Routine, Tile
from brograph.codegen.target import Target


@dataclass(frozen=True)
class ShortenRows(Routine):
    lanes: int
    parameters = (
        "ptr %source, i64 %stride, i64 %rows, i64 %depth, ptr %codes, i64 %codes_stride, ptr %scales, "
        "i64 %scales_stride"
    )

    def source(self, target: Target) -> str:
        return self.render("shorten_rows", target)


@dataclass(frozen=True)
class ShortenPanel(Routine):
    # Of floats.
    tile: Tile
    parameters = "ptr %panel, i64 %depth, i64 %columns, ptr %codes, i64 %codes_stride, ptr %scales"

    def source(self, target: Target) -> str:
        return self.render("shorten_panel", target)
