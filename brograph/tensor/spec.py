"""The type of a program's input or output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from brograph.ir import dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Node
from brograph.tensor.dim import Dim, unwrap_length, wrap_length


@dataclass(frozen=True, init=False)
class Spec:
    """A shape, a dtype and perhaps a name.

    A string in `shape` is a symbolic length: one program serves every value, and equal strings must be equal at the
    call. In `Program.outputs` a string may also be an expression in those lengths.
    """

    shape: tuple[Any, ...]
    dtype: DType
    name: str | None

    def __init__(self, shape: Sequence[int | str | Dim], dtype: Any, name: str | None = None) -> None:
        if not isinstance(shape, tuple | list):
            raise TypeError(f"Spec: the shape must be a tuple or a list, but got {shape!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Spec: the name must be a string, but got {name!r}")
        object.__setattr__(self, "shape", tuple(_checked_length(length, shape) for length in shape))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Spec({self.shape}, {self.dtype.name!r}{name})"


def _checked_length(length: Any, shape: Sequence[Any]) -> int | str | Dim:
    if isinstance(length, Dim) or (isinstance(length, str) and length):
        return length
    rule = f"Spec: a length must be an int of at least 0, or a name such as 'batch', but got {length!r} in {shape}"
    if isinstance(length, bool) or not hasattr(length, "__index__"):
        raise TypeError(rule)
    if length < 0:
        raise ValueError(rule)
    return int(length)


def shape_of(spec: Spec) -> Shape:
    return tuple(lengths.symbol(length) if isinstance(length, str) else unwrap_length(length) for length in spec.shape)


def spec_of(node: Node, name: str) -> Spec:
    shape = [length if isinstance(length, int) else repr(wrap_length(length)) for length in node.shape]
    return Spec(shape, node.dtype, name)
