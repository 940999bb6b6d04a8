"""The routines for quantised matrices, and the kernel that decodes their rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from brograph.codegen.emit.emitter import Emitter
from brograph.codegen.kernels.products.dots import Dot
from brograph.codegen.kernels.products.tiles import DotRoutine, Routine, Tile, tallest_tile
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, KernelSpec, Launch, Pointer
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum
from brograph.ir.quantized.storage import CHUNK, PANEL, QUADS, ROW_MULTIPLE, SCHEMES, Scheme, byte_mask
from brograph.ir.schedule.groups import Group

_TASK_VALUES = 2**13
_MOST_VECTORS = 8
_INT16_MAX = 2**15 - 1


def tile_of_panels(dtype: DType, dot: Dot, target: Target) -> Tile:
    """A tile of whole panels. On a wide target they are four, which memory then serves as four streams."""
    return tallest_tile(4 if target.registers > 16 else PANEL // dot.lanes, dtype, dot, target)


class _Piece(NamedTuple):
    """Some bits of each code, few enough that `run` quads of products with them fit 16 bits."""

    shift: int
    bits: int
    run: int


class _Reading(NamedTuple):
    """How codes are multiplied: in these pieces, and less `lowered`."""

    pieces: list[_Piece]
    lowered: int = 0


def _reading(bits: int, dot: Dot, pair_bound: int) -> _Reading:
    if not dot.saturates:
        # Signed products take a whole byte as `code - 128`.
        return _Reading([_Piece(0, bits, 1)], 128 if dot.right == dtypes.int8 and bits == 8 else 0)

    def run(bits: int) -> int:
        return min(_INT16_MAX // (pair_bound * (2**bits - 1)), QUADS)

    parts = [(0, bits)] if run(bits) else [(0, 4), (4, 4)]
    return _Reading([_Piece(shift, count, run(count)) for shift, count in parts])


# Weights from -64 to 64, as quantisers make them for CPUs without VNNI, become 0 to 128, and a pair just fits 16 bits.
_NARROW = _Reading([_Piece(0, 8, 1)], 64)


def _layout(scheme: Scheme, target: Target) -> dict[str, Any]:
    """What the macros of `quantized.ll.j2` need."""
    records: list[Any] = [scheme.record, scheme.chunk_record]
    offsets = {name: offset for record in records for name, (_, offset) in record.fields.items()}
    return {
        "scheme": scheme,
        "offsets": offsets,
        "byte_mask": byte_mask,
        "byte_shuffles": target.byte_shuffles,
        "PANEL": PANEL,
        "CHUNK": CHUNK,
        "QUADS": QUADS,
    }


@dataclass(frozen=True)
class Decode(Routine):
    """As `Pack`, from a quantised matrix."""

    tile: Tile
    format: str
    parameters = "ptr %source, i64 %start, i64 %column_stride, i64 %depth, i64 %columns, ptr %panel"

    def source(self, target: Target) -> str:
        return self.render("decode", target, **_layout(SCHEMES[self.format], target))


@dataclass(frozen=True)
class IntegerMultiply(DotRoutine):
    """Multiplies some rows of 8-bit codes by a tile's width of a quantised matrix, over the whole depth."""

    tile: Tile
    format: str
    # The most that two neighbouring codes of the left side add up to.
    pair_bound: int
    parameters = "ptr %codes, ptr %sums, ptr %scales, i64 %chunks, ptr %matrix, i64 %panel_bytes, ptr %out, i64 %rows"

    @property
    def for_one_row(self) -> "IntegerMultiply | None":
        """A tile of several panels, if this one has fewer. Memory serves their streams best with no prefetching.

        Codes in two planes take too long to put together for the CPU to look far enough ahead by itself.
        """
        wide = replace(self.tile, rows=1, vectors=ROW_MULTIPLE // self.tile.lanes)
        gains = self.tile.vectors < wide.vectors <= _MOST_VECTORS and len(SCHEMES[self.format].planes) == 1
        return replace(self, tile=wide) if gains else None

    def source(self, target: Target) -> str:
        scheme = SCHEMES[self.format]
        reading = _reading(scheme.bits, self.dot, self.pair_bound)
        narrow = _NARROW if self.dot.saturates and self.tile.dtype == self.dot.sums and self.tile.rows > 1 else None
        return self.render("integer_multiply", target, reading=reading, narrow=narrow, **_layout(scheme, target))


@dataclass(frozen=True)
class DecodedRows(KernelSpec):
    format: str

    def source(self, kernel: Kernel, target: Target) -> str:
        return Emitter(kernel, (), 1, target).render("decoded_rows", **_layout(SCHEMES[self.format], target))


@lowers("decoded_rows")
def lower_rows(group: Group, target: Target) -> Launch:
    (node,) = group.roots
    packed, positions = node.operands
    per_task = maximum(_TASK_VALUES // maximum(node.shape[-1], 1), 1)
    arguments: dict[str, Pointer | Length] = {
        "matrix": Pointer(without_reshapes(packed)),
        "positions": Pointer(without_reshapes(positions)),
        "results": Pointer(node),
    }
    arguments |= {"last_row": node.attributes.rows - 1, "depth": node.shape[-1], "rows": positions.size}
    arguments |= {"panel_bytes": packed.shape[1] * packed.shape[2], "rows_per_task": per_task}
    return Launch(DecodedRows(node.attributes.format), arguments, set(), ceil_div(positions.size, per_task))
