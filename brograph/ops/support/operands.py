"""From what users pass as tensors to nodes, and back: dtype rules, scalars and promotion."""

import functools
import sys
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape, Sym
from brograph.ir.node import Node, Operand, Scalar, full
from brograph.ir.requirements import require_at_most
from brograph.ops.support import complex_arithmetic
from brograph.ops.support.arguments import as_scalar
from brograph.tensor.tensor import Tensor, asarray

# A tensor, a scalar, a Dim, or anything else that `asarray` takes.
TensorLike: TypeAlias = Any

# Every other op, but for those of `linalg`, refuses a complex operand.
TAKES_COMPLEX = frozenset(
    {
        *complex_arithmetic.RULES,
        *("angle", "imag", "astype", "stop_gradient", "sum", "mean", "fft.fft", "fft.ifft", "fft.irfft", "istft"),
        *("full", "full_like", "zeros_like", "ones_like", "empty_like", "where", "tril", "triu", "pad"),
        *("reshape", "flatten", "expand_dims", "squeeze", "permute_dims", "matrix_transpose", "moveaxis"),
        *("broadcast_to", "broadcast_arrays", "meshgrid", "tile", "repeat", "flip", "roll"),
        *("concat", "stack", "split", "unstack", "pixel_shuffle", "pixel_unshuffle"),
        *("take", "take_along_axis", "embedding", "index_copy", "slice_scatter", "at", "linspace"),
        *("prod", "cumulative_sum", "cumulative_prod", "diff", "any", "all", "count_nonzero", "nonzero"),
        *("unique_all", "unique_counts", "unique_inverse", "unique_values", "matmul", "tensordot", "vecdot", "einsum"),
        *("fft.fftn", "fft.ifftn", "fft.irfftn", "fft.fftshift", "fft.ifftshift", "random.permutation"),
    }
)


def as_operand(op: str, value: TensorLike) -> Operand:
    """A node, or a scalar that has yet to be given a dtype."""
    operand = _as_operand(op, value)
    is_complex = isinstance(operand, Node) and operand.dtype == dtypes.complex64
    if is_complex and op not in TAKES_COMPLEX and not op.startswith("linalg."):
        raise TypeError(f"{op}: does not take complex64: use real, imag or abs first")
    return operand


def _as_operand(op: str, value: TensorLike) -> Operand:
    if isinstance(value, Tensor):
        return value._node
    scalar = as_scalar(value)
    if scalar is not None:
        return scalar
    try:
        return asarray(complex(value) if isinstance(value, np.complexfloating) else value)._node
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None


def as_node(op: str, value: TensorLike) -> Node:
    operand = as_operand(op, value)
    return operand if isinstance(operand, Node) else scalar_node(op, operand, (), default_dtype(operand))


def _of_kind(op: str, name: str, value: TensorLike, allowed: Collection[DType], kind: str) -> Node:
    node = as_node(op, value)
    if node.dtype not in allowed:
        raise TypeError(f"{op}: {name} must be {kind} tensor, but got {node.dtype}")
    return node


def float_node(op: str, name: str, value: TensorLike) -> Node:
    return _of_kind(op, name, value, dtypes.FLOATS, "a float")


def integer_node(op: str, name: str, value: TensorLike) -> Node:
    return _of_kind(op, name, value, dtypes.INTEGERS, "an integer")


def bool_node(op: str, name: str, value: TensorLike) -> Node:
    return _of_kind(op, name, value, [dtypes.bool_], "a bool")


def require_rank(op: str, name: str, x: Node, least: int) -> None:
    if x.ndim < least:
        raise ValueError(f"{op}: {name} must be at least {least}-d, but got shape {x.shape}")


def default_dtype(value: Scalar) -> DType:
    return dtypes.bool_ if isinstance(value, bool) else dtypes.float32 if isinstance(value, float) else dtypes.int64


def require_fits(op: str, value: Scalar, dtype: DType) -> None:
    """Refuses a number that an integer dtype cannot hold, and an int too large for any float."""
    if dtype in dtypes.INEXACT and isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{op}: an int of {value.bit_length()} bits does not fit {dtype}")
    if dtype not in dtypes.INTEGERS or (isinstance(value, Sym) and dtype == dtypes.int64):
        return
    lowest, highest = _INTEGER_RANGES[dtype]
    if isinstance(value, Sym):
        require_at_most(lowest, value, f"{op}: {value} does not fit {dtype}")
        require_at_most(value, highest, f"{op}: {value} does not fit {dtype}")
    elif not lowest - 1 < value < highest + 1:
        raise ValueError(f"{op}: {value} does not fit {dtype}")


_INTEGER_RANGES = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in dtypes.INTEGERS}


def scalar_node(op: str, value: Scalar, shape: Shape, dtype: DType) -> Node:
    require_fits(op, value, dtype)
    return full(value, shape, dtype)


def common_dtype(op: str, operands: Iterable[Operand]) -> DType:
    """Tensors promote among themselves. A scalar counts only if it is of a higher kind than all of them."""
    of_tensors, of_scalars = [], []
    for operand in operands:
        if isinstance(operand, Node):
            of_tensors.append(operand.dtype)
        else:
            of_scalars.append(default_dtype(operand))
    # Floats come first, so that no two integers are compared when their dtype does not matter.
    of_tensors.sort(key=dtypes.kind_rank, reverse=True)
    try:
        promoted = [functools.reduce(dtypes.promote, of_tensors)] if of_tensors else []
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None
    return max(promoted + of_scalars, key=dtypes.kind_rank)


def float_dtype(dtype: DType) -> DType:
    """The dtype of a result that has fractions."""
    return dtype if dtype in dtypes.INEXACT else dtypes.float32


def computable(op: str, operand: Operand, dtype: DType, shape: Shape = ()) -> Node:
    """An operand of an op whose dtype is `dtype`, in the dtype that the op computes in. A scalar fills `shape`."""
    wide = dtypes.computed_in(dtype)
    if isinstance(operand, Node):
        return build.convert(operand, wide)
    if wide != dtype and not isinstance(operand, Sym):
        require_fits(op, operand, dtype)
        with np.errstate(over="ignore"):
            operand = float(np.array(float(operand), dtype))
    return scalar_node(op, operand, shape, wide)


def parameter(op: str, name: str, value: Any, dtype: DType) -> Node:
    """A numeric option as a 0-d node. It may be a 0-d tensor, which is what arithmetic on a Dim gives."""
    operand = as_operand(op, value)
    if not isinstance(operand, Node):
        return scalar_node(op, operand, (), dtype)
    if operand.shape:
        raise ValueError(f"{op}: {name} must be a scalar, but got shape {operand.shape}")
    return build.convert(operand, dtype)


def rounded(result: Node, dtype: DType) -> Tensor:
    """The one conversion that ends an op."""
    return Tensor(build.convert(result, dtype))
