"""Attention, and the fused layers that `torch.nn`'s transformers use in inference."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import positions, pulled_back, widened
from brograph.torch.registry import converts

_PADDING_MASK = 1


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    return bg.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.ndim == k.ndim > 2 and _is_grouped(q, k)
    )


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    return isinstance(q.shape[-3], int) and isinstance(k.shape[-3], int) and q.shape[-3] > k.shape[-3]


def _require_no_dropout(p: float) -> None:
    if p:
        raise NotImplementedError("it has dropout")


@converts("scaled_dot_product_attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    p: float,
    is_causal: bool,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    _require_no_dropout(p)
    return _attend(q, k, v, mask, is_causal, scale)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, p: float, is_causal: bool, *, attn_mask: Any = None, scale: Any = None
) -> tuple[Tensor, Tensor]:
    """Also the logarithm of each row's sum, which the backward pass below does not read."""
    _require_no_dropout(p)
    keys = bg.repeat(k, q.shape[1] // k.shape[1], axis=1) if _is_grouped(q, k) else k
    scores = widened(q) @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    scores = bg.where(positions(scores, 3) <= positions(scores, 2), scores, -bg.inf) if is_causal else scores
    sums = _log_sum(scores)
    return _attend(q, k, v, attn_mask, is_causal, scale), sums


def _log_sum(scores: Tensor) -> Tensor:
    peak = scores.max(axis=-1)
    return bg.where(peak == -bg.inf, 0, peak + bg.log(bg.exp(scores - peak[..., None]).sum(axis=-1)))


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, attn_mask: Any = None, scale: Any = None
) -> list[Tensor]:
    *_, p, is_causal = others
    _require_no_dropout(p)
    mask = None if attn_mask is None else widened(attn_mask)
    return pulled_back(lambda q, k, v: _attend(q, k, v, mask, is_causal, scale), *map(widened, (g, q, k, v)))


@converts("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    needs_weights: bool = False,
    averages: bool = True,
    mask_type: int | None = None,
) -> list[Any]:
    """Here a mask hides a key wherever it is not 0, and a query that sees no key gives NaN."""

    def project(x: Tensor, number: int) -> Tensor:
        rows = slice(number * width, (number + 1) * width)
        y = bg.linear(widened(x), qkv_weight[rows], qkv_bias[rows])
        return bg.moveaxis(y.reshape((*x.shape[:2], heads, width // heads)), 2, 1)

    q, k, v = map(project, (query, key, value), range(3))
    seen = None if mask is None else ~mask.astype(bg.bool)
    seen = seen[:, None, None, :] if seen is not None and mask_type == _PADDING_MASK else seen
    y, weights = bg.scaled_dot_product_attention(q, k, v, seen), bg.attention_weights(q, k, seen)
    if seen is not None:
        y, weights = (bg.where(bg.any(seen, axis=-1, keepdims=True), each, bg.nan) for each in (y, weights))
    y = bg.linear(bg.moveaxis(y, 1, 2).reshape(query.shape), out_weight, out_bias)
    return [y, (weights.mean(axis=1) if averages else weights) if needs_weights else None]


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    projections, (uses_gelu, norm_first, eps), (mask, mask_type) = others[:4], others[4:7], others[15:]
    settings: Any = (width, heads, *projections, mask, False, False, mask_type)
    norms, (up, down) = (others[7:9], others[9:11]), (others[11:13], others[13:15])

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, *settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return bg.linear((bg.gelu if uses_gelu else bg.relu)(bg.linear(x, *up)), *down)

    x = widened(x)
    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(bg.layer_norm(x, (width,), *norm, eps=eps))
        else:
            x = bg.layer_norm(x + block(x), (width,), *norm, eps=eps)
    return x
