"""The fused ops that ONNX Runtime's optimisers leave in a model, but for attention and quantisation."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.elementwise import ACTIVATIONS
from brograph.onnx.converters.layers.convolution import conv
from brograph.onnx.converters.products import gemm
from brograph.onnx.registry import CONVERTERS, converts
from brograph.onnx.values import require_choice

_ACTIVATIONS = (*ACTIVATIONS, "HardSwish", "Clip")


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


converts("com.microsoft.Gelu")(lambda x: bg.gelu(x))
converts("com.microsoft.BiasGelu")(lambda x, bias: bg.gelu(x + bias))
converts("com.microsoft.FastGelu")(lambda x, bias=None: bg.gelu(_plus(x, bias), approximate="tanh"))
converts("com.microsoft.QuickGelu")(lambda x, *, alpha=1.702: bg.silu(x) if alpha == 1 else x * bg.sigmoid(alpha * x))
converts("com.microsoft.BiasSplitGelu")(lambda x, bias: bg.geglu(x + bias))
converts("com.microsoft.BiasAdd")(lambda x, bias, skip: x + bias + skip)


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    mean, variance = bg.mean(total, axis=-1, keepdims=True), bg.var(total, axis=-1, keepdims=True)
    return bg.layer_norm(total, total.shape[-1:], gamma, beta, eps=epsilon), mean, bg.rsqrt(variance + epsilon), total


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    inverse = bg.rsqrt(bg.mean(total * total, axis=-1, keepdims=True) + epsilon)
    return bg.rms_norm(total, total.shape[-1:], gamma, eps=epsilon), bg.zeros_like(inverse), inverse, total


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if segment_ids is not None and segments is None:
        raise ValueError("segment_ids must come with a table of their embeddings")
    placed = positions[: ids.shape[1]] if position_ids is None else bg.embedding(position_ids, positions)
    total = _plus(
        bg.embedding(ids, words) + placed, None if segment_ids is None else bg.embedding(segment_ids, segments)
    )
    lengths = bg.zeros(ids.shape[:1]) if mask is None else bg.count_nonzero(mask == 1, axis=1)
    return bg.layer_norm(total, total.shape[-1:], gamma, beta, eps=epsilon), lengths.astype(bg.int32), total


@converts("com.microsoft.GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = bg.group_norm(bg.moveaxis(x, -1, 1) if channels_last else x, groups, gamma, beta, eps=epsilon)
    y = bg.moveaxis(y, 1, -1) if channels_last else y
    return bg.silu(y) if activation else y


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = bg.moveaxis(x, 0, -2) if batch else x
        return x.mT if matrix and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _activated(x: Tensor, activation: str, parameters: Any) -> Tensor:
    if not activation:
        return x
    require_choice("the activation", activation, _ACTIVATIONS)
    named = zip(CONVERTERS[activation].parameters[1:], parameters, strict=False)
    return CONVERTERS[activation].function(x, **{name: value for name, value in named if value is not None})


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Tensor:
    return _activated(gemm(a, b, c, **attributes), activation, (activation_alpha, activation_beta))


@converts("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **attributes: Any,
) -> Tensor:
    return _activated(_plus(conv(x, weight, bias, **attributes), residual), activation, activation_params)
