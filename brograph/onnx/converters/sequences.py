"""Sequences and optionals. They exist only while the graph is built, as lists and as `None`."""

from typing import Any

import numpy as np

import brograph as bg
from brograph.onnx.registry import Call, Number, Raw, converts
from brograph.onnx.values import Known, OnnxValue, as_tensor


def _position(position: int, count: int) -> int:
    if not -count <= position < count:
        raise IndexError(f"position {position} is out of range for a sequence of {count}")
    return position % count


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[OnnxValue]:
    return []


@converts("SequenceConstruct")
def construct(*elements: Raw) -> list[OnnxValue]:
    return list(elements)


@converts("SequenceLength")
def length(sequence: Raw) -> Known:
    return Known(np.array(len(sequence), np.int64))


@converts("SequenceAt")
def element(sequence: Raw, position: Number) -> OnnxValue:
    return sequence[_position(position, len(sequence))]


@converts("SequenceInsert")
def insert(sequence: Raw, tensor: Raw, position: Number = None) -> list[OnnxValue]:
    at = len(sequence) if position is None or position == len(sequence) else _position(position, len(sequence))
    return [*sequence[:at], tensor, *sequence[at:]]


@converts("SequenceErase")
def erase(sequence: Raw, position: Number = -1) -> list[OnnxValue]:
    at = _position(position, len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@converts("SplitToSequence")
def split(x: bg.Tensor, sizes: Raw = None, *, call: Call, axis: int = 0, keepdims: int = 1) -> list[OnnxValue]:
    if sizes is not None:
        return list(bg.split(x, call.read(sizes).tolist(), axis=axis))
    return list(bg.split(x, 1, axis=axis) if keepdims else bg.unstack(x, axis=axis))


@converts("ConcatFromSequence")
def concat(sequence: Raw, *, axis: int, new_axis: int = 0) -> bg.Tensor:
    return bg.stack(as_tensor(sequence), axis=axis) if new_axis else bg.concat(as_tensor(sequence), axis=axis)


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
