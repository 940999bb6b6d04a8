"""Sequences and optionals. While the graph is built they are lists and `None`, unless a sequence has to be `Packed`."""

import functools
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import Call, Raw, Scalar, converts
from brograph.onnx.values import (
    Known,
    OnnxValue,
    Packed,
    along,
    as_count,
    as_tensor,
    checked_axis,
    is_int,
    require_at_least,
    require_true,
    same_shape,
    scalar_of,
)


def _resized(x: Tensor, shape: Any) -> Tensor:
    """With its last axes padded or cut to `shape`."""
    pairs = zip(reversed(shape), reversed(x.shape), strict=False)
    return bg.pad(x, [width for new, old in pairs for width in (0, new - old)])


def _lengths(shape: Any) -> Tensor:
    return Known(np.fromiter(shape, object), "int64").tensor


def shapes_of(sequence: Packed) -> Tensor:
    count, *shape = sequence.rows.shape
    return bg.broadcast_to(_lengths(shape), (count, len(shape))) if sequence.shapes is None else sequence.shapes


def packed(sequence: OnnxValue, like: Tensor | None = None) -> Packed:
    """An empty list takes the rank and the dtype of the rows `like`."""
    if isinstance(sequence, Packed):
        return sequence
    if not sequence:
        if like is None:
            raise ValueError("the sequence is empty")
        return Packed(without_rows(like), None)
    elements = as_tensor(sequence)
    if any(each.ndim != elements[0].ndim for each in elements):
        raise TypeError("a sequence whose length or position depends on data needs elements of one rank")
    if all(same_shape(each.shape, elements[0].shape) for each in elements):
        return Packed(bg.stack(elements), None)
    shapes = [each.shape for each in elements]
    largest = [functools.reduce(bg.maximum, lengths) for lengths in zip(*shapes, strict=True)]
    return Packed(bg.stack([_resized(each, largest) for each in elements]), bg.stack(list(map(_lengths, shapes))))


def without_rows(like: Tensor) -> Tensor:
    """Only fixed lengths are kept, since the others may be those of a branch that is not taken."""
    return bg.zeros([0, *(each if isinstance(each, int) else 0 for each in like.shape[1:])], dtype=like.dtype)


def _count(sequence: OnnxValue) -> Any:
    return sequence.rows.shape[0] if isinstance(sequence, Packed) else len(sequence)


def _is_plain(sequence: OnnxValue, position: Any) -> bool:
    return isinstance(sequence, list) and isinstance(position, int)


def _position(position: Any, count: Any, may_be_end: bool = False) -> Any:
    """Counted from the start."""
    if isinstance(position, int) and isinstance(count, int):
        if not -count <= position < count + may_be_end:
            raise IndexError(f"position {position} is out of range for a sequence of {count}")
        return position + count * (position < 0)
    at = bg.asarray(position).astype(bg.int64)
    require_true((at >= -count) & (at < count + int(may_be_end)), "the position is out of range for the sequence")
    return bg.minimum(as_count(bg.maximum(bg.where(at < 0, at + count, at), 0)), count)


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[OnnxValue]:
    return []


@converts("SequenceConstruct")
def construct(*elements: Raw) -> list[OnnxValue]:
    return list(elements)


@converts("SequenceLength")
def length(sequence: Raw) -> Known:
    return Known(_count(sequence), "int64")


@converts("SequenceAt")
def element(sequence: Raw, position: Scalar) -> OnnxValue:
    if _is_plain(sequence, position):
        return sequence[_position(position, len(sequence))]
    sequence, at = packed(sequence), bg.asarray(position)
    row = bg.take(sequence.rows, at, axis=0)
    if sequence.shapes is None:
        return row
    shape = bg.unstack(bg.take(sequence.shapes, at, axis=0))
    if sequence.padded_axis is None:
        return row[(*map(slice, shape), ...)]
    return row[along(sequence.padded_axis, slice(shape[sequence.padded_axis]))]


@converts("SequenceInsert")
def insert(sequence: Raw, tensor: Raw, position: Scalar = None) -> OnnxValue:
    count = _count(sequence)
    at = count if position is None else _position(position, count, may_be_end=True)
    if _is_plain(sequence, at):
        return [*sequence[:at], tensor, *sequence[at:]]
    new = packed([tensor])
    old = packed(sequence, like=new.rows)
    if old.rows.ndim != new.rows.ndim:
        raise TypeError("a sequence whose length or position depends on data needs elements of one rank")

    def joined(rows: Tensor, row: Tensor) -> Tensor:
        return bg.concat([rows, row] if position is None else [rows[:at], row, rows[at:]])

    # The shape of no rows says nothing.
    pairs = zip(old.rows.shape[1:], tensor.shape, strict=True)
    largest = [a if is_int(a - b, 0) else bg.maximum(a * bg.minimum(count, 1), b) for a, b in pairs]
    rows = joined(_resized(old.rows, largest), _resized(new.rows, largest))
    return Packed(rows, joined(shapes_of(old), shapes_of(new)))


@converts("SequenceErase")
def erase(sequence: Raw, position: Scalar = -1) -> OnnxValue:
    at = _position(position, _count(sequence))
    if _is_plain(sequence, at):
        return [*sequence[:at], *sequence[at + 1 :]]
    old = packed(sequence)
    rows, shapes = (bg.concat([each[:at], each[at + 1 :]]) for each in (old.rows, shapes_of(old)))
    if old.shapes is None:
        return Packed(rows, None)
    largest = bg.max(bg.pad(shapes, [0, 0, 0, 1]), axis=0)
    return Packed(rows[(slice(None), *map(slice, bg.unstack(largest)))], shapes)


@converts("SplitToSequence")
def split(x: Tensor, sizes: Raw = None, *, call: Call, axis: int = 0, keepdims: int = 1) -> OnnxValue:
    axis = checked_axis(axis, x.ndim)
    total = x.shape[axis]
    if sizes is None or (not sizes.ndim and scalar_of(sizes) == 1):
        if isinstance(total, int):
            return list(bg.split(x, 1, axis=axis) if keepdims else bg.unstack(x, axis=axis))
        rows = bg.moveaxis(x, axis, 0)
        return Packed(bg.expand_dims(rows, axis + 1) if keepdims else rows, None)
    if sizes.ndim and isinstance(sizes.size, int):
        return list(bg.split(x, list(map(as_count, call.scalars(sizes))), axis=axis))
    if sizes.ndim:
        return _pieces(x, as_tensor(sizes).astype(bg.int64), axis)
    size = as_count(*call.scalars(sizes))
    if isinstance(size, int) and isinstance(total, int):
        return list(bg.split(x, size, axis=axis))
    require_at_least(size, 1, f"the size must be positive, but got {size}")
    return _pieces(x, bg.minimum(total - bg.arange((total + size - 1) // size) * size, size), axis)


def _pieces(x: Tensor, sizes: Tensor, axis: int) -> Packed:
    total = x.shape[axis]
    require_true(bg.all(sizes >= 0) & (bg.sum(sizes) == total), "the sizes must add up to the length of the axis")
    starts, longest = bg.cumulative_sum(sizes) - sizes, bg.max(bg.pad(sizes, [0, 1]))
    rows = bg.take(x, bg.minimum(starts[:, None] + bg.arange(longest), total - 1), axis=axis)
    shapes = bg.where(bg.arange(x.ndim) == axis, sizes[:, None], _lengths(x.shape))
    return Packed(bg.moveaxis(rows, axis, 0), shapes, axis)


@converts("ConcatFromSequence")
def concat(sequence: Raw, *, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, list):
        return bg.stack(as_tensor(sequence), axis=axis) if new_axis else bg.concat(as_tensor(sequence), axis=axis)
    count, *shape = sequence.rows.shape
    axis = checked_axis(axis, len(shape) + new_axis)
    require_at_least(count, 1, "the sequence is empty")
    if sequence.shapes is not None:
        may_differ = bg.arange(len(shape)) == (-1 if new_axis else axis)
        require_true(bg.all((sequence.shapes == _lengths(shape)) | may_differ), "the elements' shapes do not fit")
    rows = bg.moveaxis(sequence.rows, 0, axis)
    if new_axis:
        return rows
    if sequence.shapes is None:
        return bg.flatten(rows, axis, axis + 1)
    return rows[along(axis, bg.arange(shape[axis]) < sequence.shapes[:, axis, None])]


@converts("Optional")
def optional(x: Raw = None, *, type: Any = None) -> OnnxValue:
    return x


@converts("OptionalHasElement")
def has_element(x: Raw = None) -> Known:
    return Known(np.array(x is not None))


@converts("OptionalGetElement")
def get_element(x: Raw) -> OnnxValue:
    if x is None:
        raise ValueError("the optional is empty")
    return x
