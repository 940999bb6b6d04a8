"""How quantised matrices lie in memory: one layout for every format and every target.

A matrix is `(rows, depth)`. Its rows are interleaved in *panels* of 16, so that each 32-bit lane of a vector holds four
consecutive codes of one row, and a product needs no sum across lanes. Along the depth a panel is a sequence of
*blocks*, each a header and then *chunks* of 32 codes. A value is

    (scale * sub_scale) * (code - zero) + offset * sub_offset

where the header has the scale and the offset, a chunk has the two small factors for each of its groups, and what a
scheme lacks drops out. In a scheme with `levels`, a code is first looked up there. Artifacts hold this layout, so a
scheme never changes once it is released.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from brograph.ir import dtypes
from brograph.ir.buffer import Empty
from brograph.ir.dtypes import DType
from brograph.ir.node import Array

PANEL = 16
CHUNK = 32
QUADS = CHUNK // 4
# The rows are padded to a multiple of this, the width of the widest tile.
ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Scheme:
    # The bits of a code in each plane, the lowest first. A plane of b bits takes b vectors for each chunk, and has
    # the codes of quad q at bit (q * b) % 8 of the bytes of vector (q * b) // 8.
    planes: tuple[int, ...]
    zero: int = 0
    scale: DType | None = dtypes.float16
    has_offset: bool = False
    # Only a block of several chunks has sub-scales.
    chunks: int = 1
    group: int = CHUNK
    # Whether a code is an 8-bit float.
    is_float: bool = False
    # The byte that each of 16 codes stands for, if they are not evenly spaced.
    levels: tuple[int, ...] = ()

    @property
    def block(self) -> int:
        return self.chunks * CHUNK

    @property
    def bits(self) -> int:
        """Of a code as it is multiplied."""
        return 8 if self.levels else sum(self.planes)

    @property
    def groups(self) -> int:
        """In one chunk."""
        return CHUNK // self.group

    @property
    def plane_places(self) -> list[tuple[int, int]]:
        """Each plane's bits, and those of the planes below it."""
        return [(bits, sum(self.planes[:number])) for number, bits in enumerate(self.planes)]

    @functools.cached_property
    def chunk_record(self) -> DType:
        small = [f"sub_{name}" for name in self._factors] if self.chunks > 1 else []
        planes = [(f"plane{number}", np.uint8, (bits, PANEL, 4)) for number, bits in enumerate(self.planes)]
        return np.dtype([*((name, np.int8, (self.groups, PANEL)) for name in small), *planes])

    @functools.cached_property
    def record(self) -> DType:
        """One block of one panel."""
        header = [(name, self.scale, (PANEL,)) for name in self._factors]
        return np.dtype([*header, ("chunks", self.chunk_record, (self.chunks,))])

    @property
    def _factors(self) -> list[str]:
        return [] if self.scale is None else ["scale", "offset"] if self.has_offset else ["scale"]


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SCHEMES = {
    # These two have one scale for each row, which the op applies.
    "int8": Scheme((8,), zero=128, scale=None),
    "fp8_e4m3": Scheme((8,), scale=None, is_float=True),
    "q8_0": Scheme((8,), zero=128),
    "q4_0": Scheme((4,), zero=8),
    "q4_1": Scheme((4,), has_offset=True),
    "q5_0": Scheme((4, 1), zero=16),
    "q5_1": Scheme((4, 1), has_offset=True),
    "q2_k": Scheme((2,), has_offset=True, chunks=8, group=16),
    "q3_k": Scheme((2, 1), zero=4, chunks=8, group=16),
    "q4_k": Scheme((4,), has_offset=True, chunks=8),
    "q5_k": Scheme((4, 1), has_offset=True, chunks=8),
    "q6_k": Scheme((4, 2), zero=32, chunks=8, group=16),
    "iq4_nl": Scheme((4,), zero=128, levels=tuple(level + 128 for level in _IQ4_LEVELS)),
    "affine4": Scheme((4,), scale=dtypes.float32, has_offset=True),
    "affine8": Scheme((8,), scale=dtypes.float32, has_offset=True),
    "centred4": Scheme((4,), zero=8, scale=dtypes.float32),
}


class Fields(NamedTuple):
    """A matrix taken apart. The codes are unsigned, and there is a whole number of blocks of them in each row."""

    code: Array  # (rows, depth)
    scale: Any = None  # (rows, blocks)
    offset: Any = None
    sub_scale: Any = None  # (rows, depth / group)
    sub_offset: Any = None


def packed_shape(scheme: Scheme, rows: int, depth: int) -> tuple[int, int, int]:
    return -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE // PANEL, -(-depth // scheme.block), scheme.record.itemsize


def empty_packed(scheme: Scheme, rows: int, depth: int, empty: Empty) -> Array:
    """Room for a matrix: `uint8 (panels, blocks, bytes)`, with zeros in the panels that only pad it."""
    packed = empty(packed_shape(scheme, rows, depth), dtypes.uint8)
    packed[rows // PANEL :] = 0
    return packed


def pack_into(packed: Array, scheme: Scheme, fields: Fields) -> None:
    """Fills the first panels of `packed`. A large matrix is best packed a slice of its panels at a time."""
    panels, blocks = -(-len(fields.code) // PANEL), packed.shape[1]
    records = packed[:panels].view(scheme.record)[..., 0]

    def by_panel(field: Array, *inner: int) -> Array:
        missing = panels * PANEL - len(field)
        return (np.pad(field, [(0, missing), (0, 0)]) if missing else field).reshape(panels, PANEL, blocks, *inner)

    for name, field in fields._asdict().items():
        if field is not None and name in ("scale", "offset"):
            records[name] = by_panel(field).transpose(0, 2, 1)
        elif field is not None and name != "code":
            records["chunks"][name] = np.moveaxis(by_panel(field, scheme.chunks, scheme.groups), 1, -1)
    quads = by_panel(np.ascontiguousarray(fields.code).view(np.uint32), scheme.chunks, QUADS)
    for number, (bits, below) in enumerate(scheme.plane_places):
        plane = quads >> below & byte_mask(bits) if len(scheme.planes) > 1 else quads
        # Neighbours are merged until their bytes are full, which keeps every pass contiguous.
        while plane.shape[-1] > bits:
            pairs = plane.view(np.uint64)
            merged = pairs >> 32 - 8 * bits // plane.shape[-1]
            merged |= pairs
            plane = merged.astype(np.uint32)
        records["chunks"][f"plane{number}"].view(np.uint32)[..., 0] = np.moveaxis(plane, 1, -1)


def unpack(packed: Array, scheme: Scheme) -> Fields:
    """The fields of every row, those that pad the matrix included."""
    records = np.ascontiguousarray(packed).view(scheme.record)[..., 0]
    chunks = records["chunks"]

    def by_row(field: Array) -> Array:
        return np.moveaxis(field, -1, 1).reshape(len(packed) * PANEL, int(np.prod(field.shape[1:-1])))

    quads = np.zeros((*chunks.shape, QUADS, PANEL), np.uint32)
    for number, (bits, below) in enumerate(scheme.plane_places):
        plane = chunks[f"plane{number}"].view(np.uint32)[..., 0]
        for quad in range(QUADS):
            quads[..., quad, :] |= (plane[..., quad * bits // 8, :] >> quad * bits % 8 & byte_mask(bits)) << below
    factors = {
        name: by_row(source[name])
        for source in (records, chunks)
        for name in source.dtype.names or ()
        if name in Fields._fields
    }
    return Fields(np.ascontiguousarray(by_row(quads)).view(np.uint8), **factors)


def decode(fields: Fields, scheme: Scheme) -> Array:
    """The `float32` values."""
    if scheme.is_float:
        return fields.code.view(ml_dtypes.float8_e4m3fn).astype(np.float32)

    def spread(factor: Array, small: Array | None) -> Array:
        by_group = np.repeat(factor.astype(np.float32), scheme.block // scheme.group, -1)
        return np.repeat(by_group if small is None else by_group * small, scheme.group, -1)

    values = np.array(scheme.levels, np.float32)[fields.code] if scheme.levels else fields.code.astype(np.float32)
    values -= scheme.zero
    if fields.scale is not None:
        values *= spread(fields.scale, fields.sub_scale)
    if fields.offset is not None:
        values += spread(fields.offset, fields.sub_offset)
    return values


def byte_mask(bits: int) -> int:
    """The low `bits` of each of four bytes."""
    return (2**bits - 1) * 0x01010101
