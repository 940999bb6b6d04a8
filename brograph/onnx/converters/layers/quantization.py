"""Linear quantisation.

Products and convolutions are written in floats, on `(codes - zero) * scale`. Where one side is a weight, the compiler
recognises that form and uses its integer and quantised kernels.
"""

from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.layers.convolution import conv
from brograph.onnx.registry import converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import along, checked_axis, is_int, laid_along, require_choice

# A float32 sum of this many products of centred 8-bit integers is still exact.
_EXACT_DEPTH = 2**24 // 255**2
# The `accuracy_level` at which MatMulNBits may round its activations to 8 bits, and how many then share a scale.
_INT8_ACCURACY, _ROUNDED_TOGETHER = 4, 32


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, for the tensor, for each slice or for each block, shaped to broadcast to `x`."""
    if is_int(parameter.size, 1):
        return parameter.reshape(())
    axis = checked_axis(axis, x.ndim)
    if block_size:
        return bg.repeat(parameter, block_size, axis=axis)[along(axis, slice(x.shape[axis]))]
    return laid_along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def centred(x: Tensor, zero: Tensor | None, axis: int = 0, block_size: int = 0, dtype: Any = bg.float32) -> Tensor:
    wide = x.astype(dtype)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size).astype(dtype)


def rounded(steps: Tensor, zero: Any, dtype: np.dtype[Any]) -> Tensor:
    return bg.clip(bg.round(steps) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else bg.uint8
    divided_in = dtype_of(precision) if precision else scale.dtype
    steps = (x.astype(divided_in) / _spread(scale, x, axis, block_size).astype(divided_in)).astype(bg.float32)
    return rounded(steps, 0 if zero is None else _spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    y = centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Row by row first, which threads can share and which fuses with a norm.
    rows = -1 if x.ndim else None
    lowest, highest = bg.minimum(bg.min(bg.min(x, axis=rows)), 0), bg.maximum(bg.max(bg.max(x, axis=rows)), 0)
    scale = bg.where(highest == lowest, 1, (highest - lowest) / 255)
    zero = rounded(-lowest / scale, 0, bg.uint8)
    return rounded(x / scale, zero, bg.uint8), scale, zero


@converts("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    depth = a.shape[-1]
    exact = bg.float32 if isinstance(depth, int) and depth <= _EXACT_DEPTH else bg.float64
    return (centred(a, a_zero, -2, dtype=exact) @ centred(b, b_zero, -1, dtype=exact)).astype(bg.int32)


@converts("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    y = centred(a, a_zero, -2) @ centred(b, b_zero, -1)
    factor = centred(_spread(a_scale, a, -2), None) * _spread(b_scale, b, -1) / _spread(scale, y, -2)
    return rounded(y * factor, _spread(zero, y, -2), zero.dtype)


@converts("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    operands = centred(x, x_zero, dtype=bg.float64), centred(weight, weight_zero, dtype=bg.float64)
    return conv(*operands, **attributes).astype(bg.int32)


@converts("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    y = conv(
        centred(x, x_zero), centred(weight, weight_zero), bias if bias is None else centred(bias, None), **attributes
    )
    return rounded(y * (x_scale * _spread(weight_scale, y, 1) / scale), zero, zero.dtype)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = (centred(a, a_zero, -2) @ centred(b, b_zero, -1)) * (a_scale * b_scale)
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    steps, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The bytes of the last axis as integers of `bits` bits, the lowest first."""
    shifts = bg.arange(0, 8, bits, dtype=bg.uint8)
    return bg.flatten((packed[..., None] >> shifts) & (2**bits - 1), -2)


@bg.custom_vjp
def _rounded_to_bytes(x: Tensor) -> Tensor:
    blocks = x.reshape((*x.shape[:-1], x.shape[-1] // _ROUNDED_TOGETHER, _ROUNDED_TOGETHER))
    scales = bg.max(bg.abs(blocks), axis=-1, keepdims=True) / 127
    codes = bg.round(blocks * bg.where(scales > 1e-37, 1 / scales, 0)).astype(bg.int8)
    return (codes.astype(bg.float32) * scales).reshape(x.shape)


_rounded_to_bytes.defvjp(lambda x: (_rounded_to_bytes(x), None), lambda _, cotangent: (cotangent,))


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    require_choice("bits", bits, (2, 4, 8))

    def for_each_column(parameter: Tensor) -> Tensor:
        if groups is not None:
            return bg.take(parameter, groups[:K], axis=1)
        return bg.repeat(parameter, block_size, axis=1)[:, :K]

    zero: Any = 2 ** (bits - 1)
    if zeros is not None:
        zeros = zeros.reshape((N, -1))
        zero = for_each_column(unpacked(zeros, bits) if zeros.dtype == bg.uint8 else zeros)
    codes = unpacked(b.reshape((N, -1)), bits)[:, :K]
    weight = (codes.astype(bg.float32) - zero) * for_each_column(scales.reshape((N, -1)))
    if accuracy_level == _INT8_ACCURACY and K % _ROUNDED_TOGETHER == block_size % _ROUNDED_TOGETHER == 0:
        return bg.linear(_rounded_to_bytes(a.astype(bg.float32)), weight, bias).astype(a.dtype)
    return bg.linear(a, weight, bias)
