"""The block formats of GGUF files: from their bytes to `Fields`, and exactly back."""

from typing import NamedTuple

import numpy as np

from brograph.ir.dtypes import DType
from brograph.ir.node import Array
from brograph.ir.quantized.storage import SCHEMES, Fields, byte_mask


class _Plane(NamedTuple):
    """Some bits of each number. A run of bytes holds as many numbers in its lowest bits, as many in the next, ..."""

    field: str
    bits: int
    run: int


class _Block(NamedTuple):
    record: DType
    # Of the codes, the lowest bits first.
    planes: tuple[_Plane, ...]


def _block(fields: str, *planes: tuple[str, int, int]) -> _Block:
    """`fields` lists `name:bytes`, or only the name of a `float16`."""
    entries = [field.partition(":") for field in fields.split()]
    record = np.dtype([(name, np.uint8, (int(size),)) if size else (name, "<f2") for name, _, size in entries])
    return _Block(record, tuple(_Plane(*plane) for plane in planes))


BLOCKS = {
    "q8_0": _block("scale low:32", ("low", 8, 32)),
    "q4_0": _block("scale low:16", ("low", 4, 16)),
    "q4_1": _block("scale offset low:16", ("low", 4, 16)),
    "q5_0": _block("scale high:4 low:16", ("low", 4, 16), ("high", 1, 1)),
    "q5_1": _block("scale offset high:4 low:16", ("low", 4, 16), ("high", 1, 1)),
    "iq4_nl": _block("scale low:16", ("low", 4, 16)),
    "q2_k": _block("small:16 low:64 scale offset", ("low", 2, 32)),
    "q3_k": _block("high:32 low:64 small:12 scale", ("low", 2, 32), ("high", 1, 32)),
    "q4_k": _block("scale offset small:12 low:128", ("low", 4, 32)),
    "q5_k": _block("scale offset small:12 high:32 low:128", ("low", 4, 32), ("high", 1, 32)),
    "q6_k": _block("low:128 high:64 small:16 scale", ("low", 4, 64), ("high", 2, 32)),
}


def row_bytes(format: str, depth: int) -> int:
    return depth // SCHEMES[format].block * BLOCKS[format].record.itemsize


def read_blocks(raw: Array, format: str) -> Fields:
    """`raw` is `uint8 (rows, bytes)`, and not empty."""
    record, (low, *higher) = BLOCKS[format]
    records = np.ascontiguousarray(raw).view(record)
    code = _spread(records[low.field], low.bits, low.run)
    for plane in higher:
        code |= _spread(records[plane.field], plane.bits, plane.run) * np.uint8(1 << low.bits)
    if format == "q8_0":
        code ^= 128
    scale, offset = records["scale"], records["offset"] if SCHEMES[format].has_offset else None
    if SCHEMES[format].chunks == 1:
        return Fields(code.reshape(len(raw), -1), scale, offset)
    small = [each.view(np.int8).reshape(len(raw), -1) for each in _read_small(records["small"], format)]
    # These formats subtract their offset.
    return Fields(code.reshape(len(raw), -1), scale, None if offset is None else -offset, *small)


def write_blocks(fields: Fields, format: str) -> Array:
    """The inverse of `read_blocks`."""
    record, (low, *higher) = BLOCKS[format]
    records = np.empty(fields.scale.shape, record)
    code = fields.code.reshape(*records.shape, -1)
    records[low.field] = _gathered(code ^ 128 if format == "q8_0" else code, low.bits, low.run)
    for plane in higher:
        records[plane.field] = _gathered(code >> low.bits, plane.bits, plane.run)
    records["scale"] = fields.scale
    if fields.offset is not None:
        records["offset"] = fields.offset if fields.sub_offset is None else -fields.offset
    if fields.sub_scale is not None:
        small = [each for each in (fields.sub_scale, fields.sub_offset) if each is not None]
        records["small"] = _write_small(format, *(each.reshape(*records.shape, -1).view(np.uint8) for each in small))
    return records.view(np.uint8)


def _read_small(small: Array, format: str) -> list[Array]:
    """Each group's sub-scale, and its sub-offset if it has one."""
    if format == "q6_k":
        return [np.ascontiguousarray(small)]
    if format == "q2_k":
        return [small & 15, small >> 4]
    if format == "q3_k":
        return [(_spread(small[..., :8], 4, 8) | _spread(small[..., 8:], 2, 4) << 4) - 32]
    # Of eight 6-bit numbers, four have a byte each, and lend its top bits to the other four, which have a nibble.
    scales, offsets, nibbles = (np.ascontiguousarray(part) for part in np.split(small, 3, -1))
    return [
        np.concatenate([own & 63, rest | own >> 6 << 4], -1)
        for own, rest in ((scales, nibbles & 15), (offsets, nibbles >> 4))
    ]


def _write_small(format: str, *small: Array) -> Array:
    if format == "q6_k":
        return small[0]
    if format == "q2_k":
        return small[0] | small[1] << 4
    if format == "q3_k":
        return np.concatenate([_gathered(small[0] + 32, 4, 8), _gathered((small[0] + 32) >> 4, 2, 4)], -1)
    nibbles = small[0][..., 4:] & 15 | small[1][..., 4:] << 4
    return np.concatenate([*(each[..., :4] | each[..., 4:] >> 4 << 6 for each in small), nibbles], -1)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """A byte for each number of a plane."""
    packed = np.array(packed, order="C")
    if bits == 8:
        return packed
    if (bits, run) == (1, 1):
        return np.unpackbits(packed.reshape(-1), bitorder="little").reshape(*packed.shape[:-1], -1)
    # NumPy is quickest at arithmetic on whole arrays, and at moving a run as one item.
    words = packed.reshape(-1).view(np.uint32)
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for number in range(8 // bits):
        runs[:, number] = (words >> number * bits & byte_mask(bits)).view(runs.dtype)
    return runs.view(np.uint8).reshape(*packed.shape[:-1], -1)


def _gathered(numbers: Array, bits: int, run: int) -> Array:
    """The plane that holds the low `bits` of each of `numbers`."""
    parts = numbers.reshape(*numbers.shape[:-1], -1, 8 // bits, run) & 2**bits - 1
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(parts << shifts, -2).reshape(*numbers.shape[:-1], -1)
