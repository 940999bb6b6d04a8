"""ONNX's attention and rotary embedding, and the pieces that ONNX Runtime's variants share with them."""

import math
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.shapes import pad_last_axes
from brograph.onnx.registry import Call, DeclinedError, converts
from brograph.onnx.values import is_float


def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(batch, length, heads * depth)` as `(batch, heads, length, depth)`."""
    if heads < 1:
        raise ValueError(f"the number of heads must be positive, but got {heads}")
    return bg.permute_dims(x.reshape((*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    return bg.flatten(bg.permute_dims(x, (0, 2, 1, 3)), 2)


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else bg.concat([past, new], axis=2)


@converts("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    valid_keys: Tensor | None = None,
    *,
    call: Call,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Tensor, ...]:
    if call.wants(3):
        raise DeclinedError("the output of the scores")
    is_flat = q.ndim == 3
    if is_flat:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = after_past(past_key, k), after_past(past_value, v)
    if mask is not None:
        mask = mask if mask.dtype in (bg.bool, bg.float32) else mask.astype(q.dtype)
        # A mask that is too short hides the remaining keys.
        mask = pad_last_axes(mask, [0], [k.shape[2] - mask.shape[-1]], value=-math.inf if is_float(mask.dtype) else 0)
    y = bg.scaled_dot_product_attention(
        q,
        k,
        v.astype(q.dtype),
        mask,
        is_causal=bool(is_causal),
        scale=scale,
        enable_gqa=True,
        kv_len=valid_keys,
        q_offset=None if past_key is None else past_key.shape[2],
        window_size=(left_window_size, right_window_size),
        softcap=softcap if softcap > 0 else None,
    )
    return join_heads(y) if is_flat else y, k, v


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`(batch, heads, length, depth)` with its first pairs of features turned by `(batch, length, pairs)` angles."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    a, b = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    turned = [a * cos - b * sin, a * sin + b * cos]
    pieces = [bg.flatten(bg.stack(turned, axis=-1), -2)] if interleaved else turned
    return bg.concat([*pieces, x[..., 2 * pairs :]], axis=-1)


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if positions is not None:
        cos, sin = bg.embedding(positions, cos), bg.embedding(positions, sin)
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    y = rotated(heads, cos[..., :pairs], sin[..., :pairs], interleaved)
    return y if x.ndim == 4 else join_heads(y)
