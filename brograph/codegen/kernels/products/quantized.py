"""The routines for quantised matrices, and the kernel that decodes their rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from brograph.codegen.emit.instructions import Instructions
from brograph.codegen.kernels.products.tiles import MAX_ROWS, Tile, heights_up_to
from brograph.codegen.lower import lowers
from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Launch, Pointer, Unit
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum
from brograph.ir.quantized.storage import CHUNK, PANEL, QUADS, SCHEMES, Scheme, byte_mask
from brograph.ir.schedule.groups import Group

_TASK_VALUES = 2**13
_INT16_MAX = 2**15 - 1


def choose_tile(dtype: DType, is_integer: bool, target: Target) -> Tile:
    """A tile of whole panels. On a wide target they are four, which memory then serves as four streams."""
    lanes = target.lanes(dtype)
    vectors = 4 if target.registers > 16 else PANEL // lanes
    # Decoding takes registers too, and more without an instruction that does a whole dot product.
    spare = 1 if not is_integer else 4 if _dot_product(target, lanes) != "pairs" else target.registers * 3 // 8
    return Tile(dtype, lanes, max(min((target.registers - vectors - spare) // vectors, MAX_ROWS), 1), vectors)


def _dot_product(target: Target, lanes: int) -> str:
    """How the target sums four products of bytes into each lane."""
    features = target.features
    if "dotprod" in features and lanes == 4:
        return "sdot"
    if "avx512vnni" in features or ("avxvnni" in features and lanes < 16):
        return "vnni"
    return "pairs" if {4: "ssse3", 8: "avx2", 16: "avx512bw"}[lanes] in features else "plain"


class _Piece(NamedTuple):
    """Some bits of each code, few enough that `run` quads of products with them fit 16 bits."""

    shift: int
    bits: int
    run: int


class _Reading(NamedTuple):
    """How codes are multiplied: in these pieces, and less `lowered`."""

    pieces: list[_Piece]
    lowered: int = 0


def _reading(bits: int, dot: str) -> _Reading:
    if dot != "pairs":
        # Signed products take a whole byte as `code - 128`.
        return _Reading([_Piece(0, bits, 1)], 128 if dot != "vnni" and bits == 8 else 0)
    # x86 adds pairs of products in 16 bits, and would saturate on whole bytes.
    parts = [(0, 4), (4, 4)] if bits == 8 else [(0, bits)]
    return _Reading([_Piece(shift, count, min(_INT16_MAX // (256 * (2**count - 1)), QUADS)) for shift, count in parts])


# Weights from -64 to 64, as quantisers make them for CPUs without VNNI, become 0 to 128, and a pair just fits 16 bits.
_NARROW = _Reading([_Piece(0, 8, 1)], 64)


def _byte_lookups(target: Target) -> dict[int, str]:
    """For each number of 32-bit lanes, the target's intrinsic that looks up every byte in a table of 16."""
    if target.arch == "aarch64":
        return {4: "aarch64.neon.tbl1.v16i8"}
    known = {"ssse3": (4, "ssse3.pshuf.b.128"), "avx2": (8, "avx2.pshuf.b"), "avx512bw": (16, "avx512.pshuf.b.512")}
    return {lanes: f"x86.{name}" for feature, (lanes, name) in known.items() if feature in target.features}


def _layout(scheme: Scheme, target: Target) -> dict[str, Any]:
    """What the macros of `quantized.ll.j2` need."""
    records: list[Any] = [scheme.record, scheme.chunk_record]
    offsets = {name: offset for record in records for name, (_, offset) in record.fields.items()}
    return {
        "scheme": scheme,
        "offsets": offsets,
        "byte_mask": byte_mask,
        "byte_lookups": _byte_lookups(target),
        "PANEL": PANEL,
        "CHUNK": CHUNK,
        "QUADS": QUADS,
    }


@dataclass(frozen=True)
class Decode(Unit):
    """As `Pack`, from a quantised matrix. Its second argument is where in the depth to start."""

    tile: Tile
    format: str
    stored = dtypes.uint8

    @property
    def declaration(self) -> str:
        return f"declare void @{self.symbol}(ptr, i64, i64, i64, i64, ptr)"

    def source(self, target: Target) -> str:
        math = Instructions(target)
        text = render("decode", spec=self, math=math, **_layout(SCHEMES[self.format], target))
        return text + "\n" + math.definitions()


@dataclass(frozen=True)
class IntegerMultiply(Unit):
    """Multiplies some rows of 8-bit codes by a tile's width of a quantised matrix, over the whole depth."""

    tile: Tile
    format: str

    @property
    def declaration(self) -> str:
        return f"declare void @{self.symbol}(ptr, ptr, ptr, i64, ptr, i64, ptr, i64)"

    def extras(self, target: Target) -> tuple[str, ...]:
        vnni = "avx512vnni" if "avx512vnni" in target.features else "avxvnni"
        return {"sdot": ("dotprod",), "vnni": (vnni,)}.get(_dot_product(target, self.tile.lanes), ())

    def source(self, target: Target) -> str:
        scheme, math = SCHEMES[self.format], Instructions(target)
        dot = _dot_product(target, self.tile.lanes)
        values: dict[str, Any] = {"dot": dot, "heights": heights_up_to(self.tile.rows)}
        values["reading"] = _reading(8 if scheme.levels else sum(scheme.planes), dot)
        values["narrow"] = _NARROW if dot == "pairs" and self.tile.dtype == dtypes.int32 else None
        text = render("integer_multiply", spec=self, tile=self.tile, math=math, **values, **_layout(scheme, target))
        return text + "\n" + math.definitions()


@dataclass(frozen=True)
class DecodedRows:
    format: str

    def callees(self) -> tuple[Unit, ...]:
        return ()

    def source(self, kernel: Kernel, target: Target) -> str:
        math, layout = Instructions(target), _layout(SCHEMES[self.format], target)
        text = render("decoded_rows", kernel=kernel, word=kernel.word, math=math, **layout)
        return text + "\n" + math.definitions()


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
