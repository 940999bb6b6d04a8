"""Scaled dot-product attention.

Every limit on positions (causal, window, cache length, packed sequences) becomes one range of keys for each query,
so that the kernel can skip what lies outside. Only `attn_mask` becomes a bias.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brograph.frontend.tensor import Tensor
from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import views
from brograph.ir.primitives.attention import attention
from brograph.ir.primitives.elementwise import sqrt
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.arguments import as_float, as_int, as_sequence
from brograph.ops.broadcasting import aligned_to, common_length, common_shape, expand
from brograph.ops.operands import TensorLike, as_node, float_node, integer_node, parameter, require_rank, rounded
from brograph.ops.positions import boundaries_passed, checked_boundaries

_OP = "scaled_dot_product_attention"
# Beyond any real position, yet small enough that a sum of a few cannot overflow.
_FAR = 2**60


class _Range(NamedTuple):
    """The keys that each query may see, and its own position among them. Each broadcasts to `(..., H, Lq)`."""

    first: Node
    stop: Node
    position: Node


def _clipped(x: Node, lowest: Length, highest: Length) -> Node:
    return elementwise("minimum", elementwise("maximum", x, lowest), highest)


def _step_integer(name: str, value: TensorLike, rows: Shape) -> Node:
    """An int, or one for each batch entry, laid out to broadcast to `rows`."""
    batch = rows[:-2]
    node = aligned_to(_OP, name, build.convert(integer_node(_OP, name, value), dtypes.int64), batch)
    return build.reshape(node, node.shape + (1,) * (len(rows) - len(batch)))


def _cached_range(rows: Shape, key_count: Length, kv_len: TensorLike, q_offset: TensorLike) -> _Range:
    position = build.positions(rows, -1)
    stop = full(key_count, (), dtypes.int64)
    if kv_len is not None:
        stop = _clipped(_step_integer("kv_len", kv_len, rows), 0, key_count)
    if q_offset is not None:
        position = position + _clipped(_step_integer("q_offset", q_offset, rows), -_FAR, _FAR)
    elif kv_len is not None:
        position = position + (stop - rows[-1])
    return _Range(full(0, (), dtypes.int64), stop, position)


def _packed_range(query_count: Length, key_count: Length, cu_seqlens_q: TensorLike, cu_seqlens_k: TensorLike) -> _Range:
    query_bounds = checked_boundaries(_OP, "cu_seqlens_q", cu_seqlens_q, query_count, from_zero=True)
    given = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    key_bounds = checked_boundaries(_OP, "cu_seqlens_k", given, key_count, from_zero=True)
    sizes = query_bounds.size, key_bounds.size
    require_equal(*sizes, f"{_OP}: cu_seqlens_q and cu_seqlens_k must be equally long, but got lengths {sizes}")
    passed = boundaries_passed(query_bounds, query_count)
    # For padding, which has passed all boundaries, both ends are the last: it sees no key.
    following = elementwise("minimum", passed, query_bounds.size - 1)
    stop = views.gather(key_bounds, following, axis=0)
    position = build.positions((query_count,), 0) + (stop - views.gather(query_bounds, following, axis=0))
    return _Range(views.gather(key_bounds, passed - 1, axis=0), stop, position)


def _windowed(visible: _Range, is_causal: bool, window_size: Sequence[int]) -> tuple[Node, Node]:
    sides = [min(as_int(_OP, "a side of window_size", side), _FAR) for side in as_sequence(window_size)]
    if len(sides) != 2 or min(sides) < -1:
        raise ValueError(f"{_OP}: window_size must be two ints of at least -1, but got {window_size}")
    left, right = sides[0], 0 if is_causal else sides[1]
    first, stop, position = visible
    if left >= 0:
        first = elementwise("maximum", first, position - left)
    if right >= 0:
        stop = elementwise("minimum", stop, position + (right + 1))
    return first, stop


def _bias(attn_mask: TensorLike, scores: Shape, dtype: DType) -> Node:
    wide = dtypes.computed_in(dtype)
    if attn_mask is None:
        return full(0, scores, wide)
    mask = as_node(_OP, attn_mask)
    if mask.dtype not in (dtypes.bool_, dtypes.float32, dtype):
        raise TypeError(f"{_OP}: attn_mask must be bool, float32 or of the dtype of q ({dtype}), but got {mask.dtype}")
    mask = aligned_to(_OP, "attn_mask", mask, scores)
    if mask.dtype == dtypes.bool_:
        mask = build.where(mask, full(0, mask.shape, wide), -np.inf)
    return build.broadcast(build.convert(mask, wide), scores)


def _leading_axes(q: Node, k: Node, v: Node, enable_gqa: bool) -> tuple[Shape, Shape]:
    """The batch and head axes of the queries and of the keys and values. They differ only where heads are grouped."""
    if not enable_gqa:
        leading = common_shape(_OP, [each.shape[:-2] for each in (q, k, v)], "the batch and head axes")
        return leading, leading
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ValueError(f"{_OP}: enable_gqa needs a head axis, but got shapes {q.shape}, {k.shape} and {v.shape}")
    batch = common_shape(_OP, [each.shape[:-3] for each in (q, k, v)], "the batch axes")
    heads, (shared,) = q.shape[-3], common_shape(_OP, [k.shape[-3:-2], v.shape[-3:-2]], "the head axes of k and v")
    if shared in (heads, 1):
        return (*batch, heads), (*batch, heads)
    problem = f"{_OP}: the {shared} key and value heads must divide the {heads} query heads"
    require_at_most(1, shared, problem)
    require_equal(heads % shared, 0, problem)
    return (*batch, heads), (*batch, shared)


def _in_groups(tensors: Sequence[Node], per_query: Sequence[Node], shared: Shape) -> list[Node]:
    """The kernel's operands with the head axis split in two: the key and value head, and the queries that share it."""
    q, k, v = tensors
    rank = len(shared)
    grouped = (*shared, q.shape[rank - 1] // shared[-1])
    q, *others = (build.reshape(each, grouped + each.shape[rank:]) for each in (q, *per_query))
    k, v = (build.broadcast(build.reshape(x, (*shared, 1, *x.shape[rank:])), grouped + x.shape[rank:]) for x in (k, v))
    return [q, k, v, *others]


def scaled_dot_product_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    attn_mask: TensorLike = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    kv_len: TensorLike = None,
    q_offset: TensorLike = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = None,
    cu_seqlens_q: TensorLike = None,
    cu_seqlens_k: TensorLike = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + attn_mask) @ v` over the keys that each query sees; zeros if it sees none.

    `q` is `(..., H, Lq, D)`, `k` is `(..., Hkv, Lk, D)` and `v` is `(..., Hkv, Lk, Dv)`. Leading axes broadcast, and
    with `enable_gqa`, `Hkv` may be any divisor of `H`. `scale` defaults to `1 / sqrt(D)`. With `softcap`, a scaled
    score `s` becomes `softcap * tanh(s / softcap)`. Query `i`, at position `p = q_offset + i`, sees key `j` unless:

    - `attn_mask`, which broadcasts to `(..., H, Lq, Lk)`, is False or `-inf` there;
    - `is_causal` and `j > p`;
    - `j` is outside `[p - left, p + right]` for `window_size=(left, right)`, where -1 is no limit;
    - `j >= kv_len`. Such rows may hold anything, even NaN, and `q_offset` then defaults to `kv_len - Lq`, not 0;
    - `cu_seqlens_q` and `cu_seqlens_k`, the boundaries of packed sequences, put the two in different sequences.

    `kv_len` and `q_offset` are ints, or integer tensors that broadcast to the axes before the heads.
    """
    queries, keys, values = float_node(_OP, "q", q), float_node(_OP, "k", k), float_node(_OP, "v", v)
    dtype = queries.dtype
    if not dtype == keys.dtype == values.dtype:
        raise TypeError(f"{_OP}: q, k and v must share a dtype, but got {dtype}, {keys.dtype} and {values.dtype}")
    for name, node in (("q", queries), ("k", keys), ("v", values)):
        require_rank(_OP, name, node, 2)
    got = f"but got shapes {queries.shape}, {keys.shape} and {values.shape}"
    depth = common_length(queries.shape[-1], keys.shape[-1], f"{_OP}: q and k must have equally many features, {got}")
    require_at_most(1, depth, f"{_OP}: q and k must have at least one feature, {got}")
    key_count = common_length(keys.shape[-2], values.shape[-2], f"{_OP}: k and v must be equally long, {got}")
    leading, shared = _leading_axes(queries, keys, values, enable_gqa)
    rows = (*leading, queries.shape[-2])

    if cu_seqlens_q is None:
        if cu_seqlens_k is not None:
            raise ValueError(f"{_OP}: cu_seqlens_k needs cu_seqlens_q")
        visible = _cached_range(rows, key_count, kv_len, q_offset)
    else:
        if kv_len is not None or q_offset is not None:
            raise ValueError(f"{_OP}: cu_seqlens_q cannot be used with kv_len or q_offset")
        visible = _packed_range(rows[-1], key_count, cu_seqlens_q, cu_seqlens_k)
    ends = [build.broadcast(end, rows) for end in _windowed(visible, is_causal, window_size)]
    per_query = [_bias(attn_mask, (*rows, key_count), dtype), *ends]

    wide = dtypes.computed_in(dtype)
    if scale is not None:
        factor = parameter(_OP, "scale", scale, wide)
    else:
        factor = full(depth**-0.5, (), wide) if isinstance(depth, int) else 1 / sqrt(full(depth, (), wide))
    cap = 1.0 if softcap is None else as_float(_OP, "softcap", softcap)
    if not 0 < cap < np.inf:
        raise ValueError(f"{_OP}: softcap must be positive and finite, but got {softcap}")

    tensors = [
        expand(build.widen(queries), (*rows, depth)),
        expand(keys, (*shared, key_count, depth)),
        expand(values, (*shared, key_count, values.shape[-1])),
    ]
    operands = tensors + per_query if shared == leading else _in_groups(tensors, per_query, shared)
    result = attention(*operands, factor, full(cap, (), wide), capped=softcap is not None)
    return rounded(build.reshape(result, (*rows, values.shape[-1])), dtype)
