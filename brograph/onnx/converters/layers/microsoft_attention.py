"""ONNX Runtime's attention ops."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.layers.attention import after_past, join_heads, rotary_embedding, rotated, split_heads
from brograph.onnx.converters.layers.quantization import matmul_integer_to_float
from brograph.onnx.registry import Count, converts
from brograph.onnx.values import is_int


def _visible(mask: Tensor, batch: Any, queries: Any, keys: Any) -> Tensor:
    """Each of ONNX Runtime's forms of a padding mask, as bools that broadcast to `(batch, heads, queries, keys)`."""
    if mask.ndim == 1:
        # The number of keys in each sequence, perhaps followed by the first key of each.
        key, limits = bg.arange(keys), mask[:, None, None, None]
        if is_int(mask.size - 2 * batch, 0):
            return (key < limits[:batch]) & (key >= limits[batch:])
        return key < limits
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Any,
    mask: Any,
    bias: Any,
    unidirectional: int,
    scale: float,
    hidden_score: float,
) -> Tensor:
    """`past` is how many of the keys come from a cache."""
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        # A hidden key gets a finite penalty, so that a sequence with no visible key still attends to something.
        penalty = bg.where(_visible(mask, q.shape[0], queries, keys), 0.0, hidden_score)
        bias = penalty if bias is None else penalty + bias
    causal: dict[str, Any] = {}
    if unidirectional and is_int(keys - past - queries, 0):
        causal = {"is_causal": True, "q_offset": past}
    elif unidirectional:
        # The queries follow the cache, however many new keys there are. But ONNX Runtime lets the last see them all.
        query = bg.arange(queries)[:, None]
        is_seen = (bg.arange(keys) <= past + query) | (query == queries - 1)
        bias = bg.where(is_seen, 0.0 if bias is None else bias, -bg.inf)
    return join_heads(bg.scaled_dot_product_attention(q, k, v, bias, scale=scale or None, **causal))


def _self_attention(
    projected: Tensor, sizes: Any, heads: int, past: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = (split_heads(each, heads) for each in bg.split(projected, sizes or projected.shape[-1] // 3, axis=-1))
    if past is not None:
        k, v = after_past(past[0], k), after_past(past[1], v)
    # The cache needs keys and values of one size. Where they differ, no model asks for it.
    cache = bg.stack([k, v]) if is_int(k.shape[-1], v.shape[-1]) else k
    return _attend(q, k, v, k.shape[2] - q.shape[2], *options), cache


def _refuse(**features: Any) -> None:
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise ValueError(f"{name} is not supported")


@converts("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = x @ weights if bias is None else x @ weights + bias
    options = mask, attention_bias, unidirectional, scale, mask_filter_value
    return _self_attention(projected, qkv_hidden_sizes, num_heads, past, *options)


@converts("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, None, num_heads, past, mask, None, unidirectional, scale, mask_filter_value)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Any = None,
    value: Any = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    # Packed operands are (batch, length, heads, 2 or 3, depth).
    operands = [query] if key is None else [query, key] if value is None else [query, key, value]
    *operands, last = operands
    operands += [bg.flatten(each, 2) for each in bg.unstack(last, axis=3)] if last.ndim == 5 else [last]
    if bias is not None:
        width = operands[0].shape[2]
        offsets = bg.split(bias, [width, width, bias.size - 2 * width])
        # Keys and values that come already split into heads have their bias in them.
        operands = [x + offset if x.ndim == 3 else x for x, offset in zip(operands, offsets, strict=True)]
    q, k, v = (split_heads(each, num_heads) if each.ndim == 3 else each for each in operands)
    k, v = after_past(past_key, k), after_past(past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    return _attend(q, k, v, past, mask, attention_bias, unidirectional, scale, mask_filter_value), k, v


@converts("com.microsoft.RotaryEmbedding")
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if positions.ndim < 2:  # The position of the first token.
        positions = positions.reshape((1, 1)) + bg.arange(x.shape[-2])
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    turned = rotary_embedding_dim or 2 * cos.shape[-1]
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned
    )


def _appended(past: Tensor | None, new: Tensor, start: Tensor, total: Any) -> Tensor:
    """A cache of `total` rows, in which each sequence has its `new` rows from its own `start` on."""
    room = bg.zeros((*new.shape[:2], total - (0 if past is None else past.shape[2]), new.shape[3]), dtype=new.dtype)
    if past is None:
        return bg.kv_cache_update(room, new, start)
    is_kept = bg.arange(total)[:, None] < start[:, None, None, None]
    return bg.kv_cache_update(bg.where(is_kept, bg.concat([past, room], axis=2), 0), new, start)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Count,
    cos: Any = None,
    sin: Any = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    if local_window_size == 0:
        raise ValueError("local_window_size must be positive, or -1 for no window")
    if (key is None) != (value is None) or (do_rotary and (cos is None or sin is None)):
        raise ValueError("key and value must come together, and do_rotary needs both cos_cache and sin_cache")
    if key is None or value is None:
        q, k, v = bg.split(
            split_heads(query, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], axis=1
        )
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    count = q.shape[2]
    cached = 0 if past_key is None else past_key.shape[2]
    # A cache that has room keeps its length.
    total = bg.maximum(cached, total_length)
    lengths = last_keys.reshape((q.shape[0],)).astype(bg.int64) + 1
    # A first prompt starts at 0, even if it is padded on the right.
    is_first = bg.full((), total_length, dtype=bg.int64) == count
    start = bg.where(is_first, 0, lengths - count)
    if do_rotary:
        if positions is None:
            positions = start[:, None] + bg.arange(count)
        else:  # Of a first prompt's positions, only the very first counts.
            positions = bg.where(is_first, positions[0, 0] + bg.arange(count), positions)
        angles = bg.embedding(positions, cos), bg.embedding(positions, sin)
        q, k = rotated(q, *angles, rotary_interleaved), rotated(k, *angles, rotary_interleaved)
    if past_key is not None and past_value is not None:
        past_value = past_value.reshape(past_key.shape)
    k, v = _appended(past_key, k, start, total), _appended(past_value, v, start, total)
    y = bg.scaled_dot_product_attention(
        q,
        k,
        v,
        attention_bias,
        is_causal=True,
        scale=scale or None,
        enable_gqa=True,
        kv_len=lengths,
        q_offset=start,
        window_size=(local_window_size - 1 if local_window_size > 0 else -1, -1),
        softcap=softcap or None,
        sinks=0.0 if head_sink is None and smooth_softmax == 1 else head_sink,
    )
    return join_heads(y), k, v
