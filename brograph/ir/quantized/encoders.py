"""Rounds `float32` rows to a quantised format. Each group's scale comes from its range, with no search."""

import ml_dtypes
import numpy as np

from brograph.ir.node import Array
from brograph.ir.quantized.blocks import BLOCKS
from brograph.ir.quantized.storage import SCHEMES, Fields, Scheme

# The largest level of each format that has one scale for a row.
ROW_LIMITS = {"int8": 127, "fp8_e4m3": 448}
FORMATS = (*ROW_LIMITS, *BLOCKS)
# The largest small factor, or if they are signed the lowest.
_SMALL_LIMITS = {"q2_k": 15, "q3_k": -32, "q4_k": 63, "q5_k": 63, "q6_k": -128}


def encode_rows(rows: Array, format: str) -> tuple[Array, Array]:
    """The codes, as `int8` or the bits of 8-bit floats, and the scale of each row."""
    limit = ROW_LIMITS[format]
    scales = np.abs(rows).max(-1, initial=0, keepdims=True) / limit
    levels = _ratio(rows, scales).clip(-limit, limit)
    is_float = SCHEMES[format].is_float
    codes = levels.astype(ml_dtypes.float8_e4m3fn).view(np.uint8) if is_float else np.rint(levels).astype(np.int8)
    return codes, scales[:, 0]


def encode_filters(filters: Array) -> tuple[Array, Array]:
    """`int8` codes for `(outputs, inputs, taps)`, and the scale of each output.

    Neighbouring pixels are alike and most activations are positive, so what counts most is the sum of the errors: over
    the taps of an input, and over the whole filter.
    """
    scales = np.abs(filters).max((1, 2), keepdims=True) / 127
    levels = _ratio(filters, scales)
    codes = _balanced(np.rint(levels), levels) if filters.shape[-1] > 1 else np.rint(levels)
    codes = _balanced(codes.reshape(len(codes), -1), levels.reshape(len(codes), -1))
    return codes.clip(-127, 127).astype(np.int8).reshape(filters.shape), scales.ravel()


def _balanced(codes: Array, levels: Array) -> Array:
    """Rounds the other way those that were nearest to it, until each row's errors add up to half a step at most."""
    errors = levels - codes
    missing = np.nan_to_num(np.rint(errors.sum(-1, keepdims=True)))
    is_moved, nearest_first = np.empty(codes.shape, bool), np.argsort(-errors * np.sign(missing), kind="stable")
    np.put_along_axis(is_moved, nearest_first, np.arange(codes.shape[-1]) < np.abs(missing), -1)
    return codes + np.sign(missing) * is_moved


def encode_blocks(rows: Array, format: str) -> Fields:
    """Formats with even levels and blocks of 32 values get the bytes that llama.cpp gives them."""
    scheme = SCHEMES[format]
    groups = rows.reshape(len(rows), -1, scheme.block // scheme.group, scheme.group)
    if format == "q8_0":
        fields = _eight_bits(groups)
    elif scheme.levels:
        fields = _nearest_levels(groups, scheme)
    else:
        fields = _one_level(groups, scheme) if scheme.chunks == 1 else _two_levels(groups, format)
    kinds = (np.uint8, np.float16, np.float16, np.int8, np.int8)
    return Fields._make(
        None if field is None else field.astype(kind).reshape(len(rows), -1)
        for field, kind in zip(fields, kinds, strict=True)
    )


def _eight_bits(groups: Array) -> Fields:
    scale = np.abs(groups).max(-1, keepdims=True) / 127
    levels = groups * _inverse(scale)
    whole = np.trunc(levels)
    # Halves go away from zero. Adding 0.5 would also take the float just below one up.
    return Fields(whole + np.trunc(2 * (levels - whole)) + 128, scale)


def _nearest_levels(groups: Array, scheme: Scheme) -> Fields:
    levels = np.array(scheme.levels, np.float32) - scheme.zero
    scale = _extreme(groups, -1) / levels[0]
    return Fields(np.searchsorted((levels[1:] + levels[:-1]) / 2, _ratio(groups, scale)), scale)


def _one_level(groups: Array, scheme: Scheme) -> Fields:
    top = 2 ** sum(scheme.planes) - 1
    offset = groups.min(-1, keepdims=True) if scheme.has_offset else None
    if offset is None:
        scale = _extreme(groups, -1) / -scheme.zero
    else:
        groups = groups - offset
        scale = groups.max(-1, keepdims=True) / top
    return Fields(np.trunc(groups * _inverse(scale) + (scheme.zero + 0.5)).clip(0, top), scale, offset)


def _two_levels(groups: Array, format: str) -> Fields:
    """The codes are chosen last, against the factors as they will be stored."""
    scheme, limit = SCHEMES[format], _SMALL_LIMITS[format]
    top = 2 ** sum(scheme.planes) - 1
    offset = sub_offset = None
    if scheme.has_offset:
        offset, sub_offset = _factors(np.minimum(groups.min(-1, keepdims=True), 0), limit)
        groups = groups - offset * sub_offset
        steps = np.maximum(groups.max(-1, keepdims=True), 0) / top
    else:
        steps = _extreme(groups, -1) / -scheme.zero
    scale, sub_scale = _factors(steps, limit)
    code = (np.rint(_ratio(groups, scale * sub_scale)) + scheme.zero).clip(0, top)
    return Fields(code, scale, offset, sub_scale, sub_offset)


def _factors(values: Array, limit: int) -> tuple[Array, Array]:
    """A `float16` for each block and a whole number for each group, whose products are close to `values`."""
    shared = (_extreme(values, -2) / limit).astype(np.float16).astype(np.float32)
    return shared, np.rint(_ratio(values, shared)).clip(min(limit, 0), max(limit, -limit - 1))


def _extreme(values: Array, axis: int) -> Array:
    """The value of the largest magnitude, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(axis, keepdims=True), axis)


def _ratio(values: Array, divisors: Array) -> Array:
    return np.divide(values, divisors, out=np.zeros_like(values), where=divisors != 0)


def _inverse(scales: Array) -> Array:
    return _ratio(np.ones_like(scales), scales)
