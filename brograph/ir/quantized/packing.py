"""Packs a large matrix a slice of its rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from brograph.ir.buffer import Empty
from brograph.ir.node import Array
from brograph.ir.quantized import encoders, storage
from brograph.ir.quantized.storage import PANEL, SCHEMES, Fields
from brograph.system.mapping import evict_if_mapped, reading

# A matrix is converted about this many values at a time, which stay in the cache and add nothing to the peak memory.
_SLICE_VALUES = 2**18


def row_slices(rows: int, depth: int) -> Iterator[slice]:
    """Cuts a matrix into runs of whole panels. One without values has none."""
    step = max(_SLICE_VALUES // max(depth, 1) // PANEL, 1) * PANEL
    return (slice(start, min(start + step, rows)) for start in range(0, rows if depth else 0, step))


def packed(format: str, source: Array, depth: int, fields_of: Callable[[Array], Fields], empty: Empty) -> Array:
    """Packs a matrix from slices of the rows of `source`. If that is a mapped file, its pages are given back."""
    scheme = SCHEMES[format]
    result = storage.empty_packed(scheme, len(source), depth, empty)
    for rows in row_slices(len(source), depth):
        with reading(source):
            storage.pack_into(result[rows.start // PANEL :], scheme, fields_of(source[rows]))
        evict_if_mapped(source[rows])
    # Reading a page also maps its neighbours, which may have been given back already.
    evict_if_mapped(source)
    return result


def row_fields(codes: Array, format: str) -> Fields:
    """Rows of a per-row format's codes, made unsigned and padded with zeros to whole blocks."""
    scheme = SCHEMES[format]
    return Fields(np.pad(codes.view(np.uint8), [(0, 0), (0, -codes.shape[1] % scheme.block)]) ^ scheme.zero)


def encoded(matrix: Array, format: str, empty: Empty) -> tuple[Array, Array | None]:
    """A matrix of floats, packed, and in a per-row format its scales. Zeros fill the last block of each row."""
    (rows, depth), scales = matrix.shape, []

    def encode(part: Array) -> Fields:
        part = np.ascontiguousarray(part, np.float32)
        if format not in encoders.ROW_LIMITS:
            return encoders.encode_blocks(np.pad(part, [(0, 0), (0, -depth % SCHEMES[format].block)]), format)
        codes, own_scales = encoders.encode_rows(part, format)
        scales.append(own_scales)
        return row_fields(codes, format)

    with np.errstate(all="ignore"):
        result = packed(format, matrix, depth, encode, empty)
    return result, np.concatenate(scales or [np.zeros(rows, np.float32)]) if format in encoders.ROW_LIMITS else None
