"""The ops that ONNX Runtime's quantisers write in place of a float op. Most decode, apply that op, and round again."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.layers.pooling import average_pool
from brograph.onnx.converters.layers.quantization import (
    centred,
    dequantize,
    dynamic_quantize_matmul,
    quantize,
    rounded,
    unpacked,
)
from brograph.onnx.converters.layers.recurrent import long_short_term
from brograph.onnx.converters.layers.windows import windows
from brograph.onnx.converters.products import gemm
from brograph.onnx.converters.shapes import pad_last_axes
from brograph.onnx.registry import Call, Ints, converts
from brograph.onnx.values import along, checked_axis, require_choice


def _encoded(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(y, scale, bg.zeros((), dtype=like.dtype) if zero is None else zero)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def arithmetic(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    call: Call,
) -> Tensor:
    combine = bg.add if call.node.op_type == "QLinearAdd" else bg.multiply
    return _encoded(combine(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, a)


@converts("com.microsoft.QLinearSigmoid")
def sigmoid(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _encoded(bg.sigmoid(dequantize(x, x_scale, x_zero)), scale, zero, x)


@converts("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *, alpha: float = 0.01
) -> Tensor:
    return _encoded(bg.leaky_relu(dequantize(x, x_scale, x_zero), negative_slope=alpha), scale, zero, x)


@converts("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """`opset` is that of the `Softmax` that it stands for, which before 13 took all the axes from `axis` on as one."""
    axis, scores = checked_axis(axis, x.ndim), dequantize(x, x_scale, x_zero)
    shares = bg.softmax(bg.flatten(scores, axis) if opset < 13 else scores, axis=axis).reshape(x.shape)
    # ONNX Runtime spreads the probabilities over a whole number of steps.
    return rounded(shares * bg.floor(1 / scale), 0 if zero is None else zero, x.dtype)


@converts("com.microsoft.QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    return quantize(bg.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


@converts("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ValueError("each tensor to join must come with a scale and a zero point")
    pieces = (dequantize(*inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    return bg.concat([quantize(each, scale, zero) for each in pieces], axis=axis)


@converts("com.microsoft.QLinearGlobalAveragePool")
def global_average(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return quantize(bg.mean(dequantize(x, x_scale, x_zero), axis=axes, keepdims=True), scale, zero)


@converts("com.microsoft.QLinearAveragePool")
def average(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    y = dequantize(bg.moveaxis(x, -1, 1) if channels_last else x, x_scale, x_zero)
    if count_include_pad:
        # Unlike in `AveragePool`, the cells that `ceil_mode` puts beyond the padding count too.
        found = windows(y.shape[2:], kernel_shape, strides, None, pads, auto_pad)
        y = pad_last_axes(y, found.before, found.reach(found.counts(ceil_mode)))
        auto_pad, ceil_mode, pads = "NOTSET", 0, None
    y = average_pool(y, kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, pads=pads, strides=strides)
    return _encoded(bg.moveaxis(y, 1, -1) if channels_last else y, scale, zero, x)


@converts("com.microsoft.QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The bias is in the steps of the product. Without a `scale` the result stays in floats."""
    operands = centred(a, a_zero), centred(b, b_zero, 0 if transB else 1), None if bias is None else centred(bias, None)
    y, factor = gemm(*operands, transA=transA, transB=transB), alpha * a_scale * b_scale
    if scale is None:
        return y * factor
    return rounded(y * (factor / scale), 0 if zero is None else zero, a.dtype if zero is None else zero.dtype)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The weights are those of `LSTM`, transposed. The input is rounded to 8 bits as a whole, and so is each state."""

    def from_input(number: int, rows: Tensor, bias: Tensor | None) -> Tensor:
        return dynamic_quantize_matmul(rows, w[number], w_scale[number], w_zero[number], bias)

    def from_state(number: int, rows: Tensor, bias: Tensor | None) -> Tensor:
        return dynamic_quantize_matmul(rows, r[number], r_scale[number], r_zero[number], bias)

    inputs = x, w.mT, r.mT, b, lengths, [hidden, memory], peepholes
    return long_short_term(*inputs, from_input, from_state, **attributes)


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    call: Call,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only what is gathered is decoded."""
    gathered, blocked = checked_axis(gather_axis, table.ndim), checked_axis(quantize_axis, table.ndim)
    # A table of a narrower type was read as one element a byte. One of bytes holds several codes in each.
    is_packed = table.dtype == bg.uint8 and call.node.inputs[0] not in call.node.widened
    if is_packed:
        require_choice("bits", bits, (2, 4, 8))
        require_choice("gather_axis", gathered, (0,))

    def elements(x: Tensor) -> Tensor:
        return unpacked(x, bits) if is_packed else x

    codes = elements(bg.take(table, indices, axis=gathered))
    block_size = block_size or table.shape[blocked]

    def for_each_code(parameter: Tensor) -> Tensor:
        if blocked == gathered:
            return bg.take(parameter, indices % table.shape[blocked] // block_size, axis=gathered)
        axis = blocked if blocked < gathered else blocked + indices.ndim - 1
        return bg.repeat(parameter, block_size, axis=axis)[along(axis, slice(codes.shape[axis]))]

    def picked(parameter: Tensor) -> Tensor:
        if blocked == gathered:
            return parameter
        shape = (*parameter.shape[:gathered], table.shape[gathered], *parameter.shape[gathered + 1 :])
        return bg.take(bg.broadcast_to(parameter, shape), indices, axis=gathered)

    zero: Any = 2 ** (bits - 1) if is_packed else 0
    if zeros is not None:
        zero = for_each_code(elements(picked(zeros))[..., : scales.shape[-1]] if is_packed else picked(zeros))
    return ((codes.astype(bg.float32) - zero) * for_each_code(picked(scales))).astype(scales.dtype)
