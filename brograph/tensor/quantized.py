"""The quantised tensor, and its making from storage. The ops that take one are in `brograph.ops`."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from brograph.compiler.driver import spread_empty
from brograph.ir.buffer import Buffer
from brograph.ir.node import Array
from brograph.ir.quantized import blocks, packing, storage
from brograph.ir.quantized.encoders import ROW_LIMITS
from brograph.ir.quantized.storage import PANEL, SCHEMES, Fields
from brograph.tensor.tensor import Tensor, asarray, constant_node


class QuantizedTensor:
    """An immutable weight that stays compressed. Get one from `quantize`, `from_codes`, `from_blocks` or a GGUF file.

    `linear`, `matmul`, `embedding` and the convolutions take it. For anything else, call `dequantize` first.
    """

    __slots__ = ("__weakref__", "_format", "_packed", "_scales", "_shape")
    # Makes `ndarray @ weight` defer to the weight.
    __array_ufunc__ = None

    def __init__(self, format: str, shape: tuple[int, ...], packed: Tensor, scales: Tensor | None = None) -> None:
        # `packed` is the matrix of `matrix_shape`. Only the per-row formats have `scales`.
        self._format, self._shape, self._packed, self._scales = format, shape, packed, scales

    @property
    def format(self) -> str:
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values it stands for."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def _parts(self) -> list[Tensor]:
        return [self._packed] if self._scales is None else [self._packed, self._scales]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"{self!r} can only be a weight of a product, embedding or convolution: call dequantize first")

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self._shape}, format={self._format!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedTensor, (self._format, self._shape, *self._parts())

    if TYPE_CHECKING:

        def __matmul__(self, other: Any) -> Tensor: ...
        def __rmatmul__(self, other: Any) -> Tensor: ...


def matrix_shape(format: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and the depth of the matrix that stores a tensor."""
    return (shape[0], math.prod(shape[1:])) if format in ROW_LIMITS else (math.prod(shape[:-1]), shape[-1])


def packed_tensor(packed: Array) -> Tensor:
    return Tensor(constant_node(Buffer(packed, reusable=True)))


def packed_from(format: str, source: Array, depth: int, fields_of: Callable[[Array], Fields]) -> Tensor:
    return packed_tensor(packing.packed(format, source, depth, fields_of, spread_empty))


def unpacked(q: QuantizedTensor) -> Iterator[tuple[slice, Fields]]:
    """The fields of `q`, a slice of its rows at a time."""
    packed = q._packed.numpy()
    for rows in packing.row_slices(*matrix_shape(q.format, q.shape)):
        fields = storage.unpack(packed[rows.start // PANEL : -(-rows.stop // PANEL)], SCHEMES[q.format])
        yield rows, Fields._make(None if field is None else field[: rows.stop - rows.start] for field in fields)


def from_block_bytes(raw: Array, format: str, shape: tuple[int, ...]) -> QuantizedTensor:
    """`raw` is known to have the right number of bytes."""
    rows, depth = matrix_shape(format, shape)
    source = raw.reshape(rows, blocks.row_bytes(format, depth))
    packed = packed_from(format, source, depth, lambda part: blocks.read_blocks(part, format))
    return QuantizedTensor(format, shape, packed)


def from_row_codes(codes: Array, scales: Array, format: str) -> QuantizedTensor:
    rows, depth = matrix_shape(format, codes.shape)
    packed = packed_from(format, codes.reshape(rows, depth), depth, lambda part: packing.row_fields(part, format))
    return QuantizedTensor(format, codes.shape, packed, asarray(scales))
