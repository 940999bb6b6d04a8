"""Scaled dot-product attention.

Every limit on positions (causal, window, cache length, packed sequences) becomes one range of keys for each query,
so that the kernel can skip what lies outside. Only `attn_mask` becomes a bias.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import composites, products, views
from brograph.ir.primitives.attention import Attention, attention, attention_from_primitives, listed_pages
from brograph.ir.primitives.elementwise import sqrt, tanh
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.layers.dropout import as_probability, dropped
from brograph.ops.support.arguments import as_float, as_int, as_sequence
from brograph.ops.support.broadcasting import aligned_to, common_length, common_shape, expand, shaped_as
from brograph.ops.support.operands import TensorLike, as_node, float_node, parameter, require_rank, rounded
from brograph.ops.support.pages import by_head, checked_table
from brograph.ops.support.positions import boundaries_passed, checked_boundaries, step_integer
from brograph.tensor.tensor import Tensor

# Beyond any real position, yet small enough that a sum of a few cannot overflow.
_FAR = 2**60


class _Range(NamedTuple):
    """The keys that each query may see, and its own position among them. Each broadcasts to `(..., H, Lq)`."""

    first: Node
    stop: Node
    position: Node


class _Problem(NamedTuple):
    """The checked arguments, broadcast in full. Keys and values may have fewer heads than the rest."""

    # The queries, the keys and, if there are any, the values.
    tensors: list[Node]
    bias: Node
    first: Node
    stop: Node
    scale: Node
    softcap: Node
    dtype: DType


def _listed(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}"


def _clipped(x: Node, lowest: Length, highest: Length) -> Node:
    return elementwise("minimum", elementwise("maximum", x, lowest), highest)


def _cached_range(op: str, rows: Shape, key_count: Length, kv_len: TensorLike, q_offset: TensorLike) -> _Range:
    position = build.positions(rows, -1)
    stop = full(key_count, (), dtypes.int64)
    if kv_len is not None:
        stop = _clipped(step_integer(op, "kv_len", kv_len, rows, 2), 0, key_count)
    if q_offset is not None:
        position = position + _clipped(step_integer(op, "q_offset", q_offset, rows, 2), -_FAR, _FAR)
    elif kv_len is not None:
        position = position + (stop - rows[-1])
    return _Range(full(0, (), dtypes.int64), stop, position)


def _packed_range(
    op: str, query_count: Length, key_count: Length, cu_seqlens_q: TensorLike, cu_seqlens_k: TensorLike
) -> _Range:
    query_bounds = checked_boundaries(op, "cu_seqlens_q", cu_seqlens_q, query_count, from_zero=True)
    given = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    key_bounds = checked_boundaries(op, "cu_seqlens_k", given, key_count, from_zero=True)
    sizes = query_bounds.size, key_bounds.size
    require_equal(*sizes, f"{op}: cu_seqlens_q and cu_seqlens_k must be equally long, but got lengths {sizes}")
    passed = boundaries_passed(query_bounds, query_count)
    # For padding, which has passed all boundaries, both ends are the last: it sees no key.
    following = elementwise("minimum", passed, query_bounds.size - 1)
    stop = views.gather(key_bounds, following, axis=0)
    position = build.positions((query_count,), 0) + (stop - views.gather(query_bounds, following, axis=0))
    return _Range(views.gather(key_bounds, passed - 1, axis=0), stop, position)


def _windowed(op: str, visible: _Range, is_causal: bool, window_size: Sequence[int]) -> tuple[Node, Node]:
    sides = [min(as_int(op, "a side of window_size", side), _FAR) for side in as_sequence(window_size)]
    if len(sides) != 2 or min(sides) < -1:
        raise ValueError(f"{op}: window_size must be two ints of at least -1, but got {window_size}")
    left, right = sides[0], 0 if is_causal else sides[1]
    first, stop, position = visible
    if left >= 0:
        first = elementwise("maximum", first, position - left)
    if right >= 0:
        stop = elementwise("minimum", stop, position + (right + 1))
    return first, stop


def _bias(op: str, attn_mask: TensorLike, scores: Shape, dtype: DType) -> Node:
    wide = dtypes.computed_in(dtype)
    if attn_mask is None:
        return full(0, scores, wide)
    mask = as_node(op, attn_mask)
    if mask.dtype not in (dtypes.bool_, dtypes.float32, dtype):
        raise TypeError(f"{op}: attn_mask must be bool, float32 or of the dtype of q ({dtype}), but got {mask.dtype}")
    mask = aligned_to(op, "attn_mask", mask, scores)
    if mask.dtype == dtypes.bool_:
        mask = build.where(mask, full(0, mask.shape, wide), -np.inf)
    return build.broadcast(build.convert(mask, wide), scores)


def _leading_axes(op: str, shapes: Sequence[Shape], enable_gqa: bool) -> tuple[Shape, Shape]:
    """The batch and head axes of the queries and of the keys and values. They differ only where heads are grouped."""
    if not enable_gqa:
        leading = common_shape(op, [shape[:-2] for shape in shapes], "the batch and head axes")
        return leading, leading
    if min(map(len, shapes)) < 3:
        raise ValueError(f"{op}: enable_gqa needs a head axis, but got shapes {_listed(shapes)}")
    batch = common_shape(op, [shape[:-3] for shape in shapes], "the batch axes")
    heads, (shared,) = shapes[0][-3], common_shape(op, [each[-3:-2] for each in shapes[1:]], "the head axes of k and v")
    if shared in (heads, 1):
        return (*batch, heads), (*batch, heads)
    problem = f"{op}: the {shared} key and value heads must divide the {heads} query heads"
    require_at_most(1, shared, problem)
    require_equal(heads % shared, 0, problem)
    return (*batch, heads), (*batch, shared)


def _in_groups(problem: _Problem, *others: Node) -> list[Node]:
    """The tensors, the bias, the ends and any others. A grouped head axis becomes the shared head and its queries."""
    q, *of_keys = problem.tensors
    per_query = [problem.bias, problem.first, problem.stop, *others]
    shared, rank = of_keys[0].shape[:-2], q.ndim - 2
    if shared == q.shape[:-2]:
        return [q, *of_keys, *per_query]
    grouped = (*shared, q.shape[rank - 1] // shared[-1])
    q, *per_query = (build.reshape(each, grouped + each.shape[rank:]) for each in (q, *per_query))
    of_keys = [
        build.broadcast(build.reshape(x, (*shared, 1, *x.shape[rank:])), grouped + x.shape[rank:]) for x in of_keys
    ]
    return [q, *of_keys, *per_query]


def _checked(
    op: str,
    given: Mapping[str, TensorLike],
    attn_mask: TensorLike,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    cached: tuple[TensorLike, TensorLike],
    window_size: Sequence[int],
    softcap: float | None,
    packed: tuple[TensorLike, TensorLike],
) -> _Problem:
    """`cached` is `kv_len` and `q_offset`, and `packed` is `cu_seqlens_q` and `cu_seqlens_k`."""
    queries, keys, *values = nodes = [float_node(op, name, value) for name, value in given.items()]
    dtype, shapes = queries.dtype, [node.shape for node in nodes]
    if any(node.dtype != dtype for node in nodes):
        raise TypeError(f"{op}: {_listed(given)} must share a dtype, but got {_listed(node.dtype for node in nodes)}")
    for name, node in zip(given, nodes, strict=True):
        require_rank(op, name, node, 2)
    got = f"but got shapes {_listed(shapes)}"
    depth = common_length(queries.shape[-1], keys.shape[-1], f"{op}: q and k must have equally many features, {got}")
    require_at_most(1, depth, f"{op}: q and k must have at least one feature, {got}")
    key_count = common_length(keys.shape[-2], shapes[-1][-2], f"{op}: k and v must be equally long, {got}")
    leading, shared = _leading_axes(op, shapes, enable_gqa)
    rows = (*leading, queries.shape[-2])

    if packed[0] is None:
        if packed[1] is not None:
            raise ValueError(f"{op}: cu_seqlens_k needs cu_seqlens_q")
        visible = _cached_range(op, rows, key_count, *cached)
    else:
        if any(each is not None for each in cached):
            raise ValueError(f"{op}: cu_seqlens_q cannot be used with kv_len or q_offset")
        visible = _packed_range(op, rows[-1], key_count, *packed)
    first, stop = (build.broadcast(end, rows) for end in _windowed(op, visible, is_causal, window_size))
    bias = _bias(op, attn_mask, (*rows, key_count), dtype)

    wide = dtypes.computed_in(dtype)
    if scale is not None:
        factor = parameter(op, "scale", scale, wide)
    else:
        factor = full(depth**-0.5, (), wide) if isinstance(depth, int) else 1 / sqrt(full(depth, (), wide))
    cap = 1.0 if softcap is None else as_float(op, "softcap", softcap)
    if not 0 < cap < np.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, but got {softcap}")

    tensors = [expand(build.widen(queries), (*rows, depth)), expand(keys, (*shared, key_count, depth))]
    tensors += [expand(each, (*shared, key_count, each.shape[-1])) for each in values]
    return _Problem(tensors, bias, first, stop, factor, full(cap, (), wide), dtype)


def scaled_dot_product_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    attn_mask: TensorLike = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    kv_len: TensorLike = None,
    q_offset: TensorLike = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = None,
    cu_seqlens_q: TensorLike = None,
    cu_seqlens_k: TensorLike = None,
    sinks: TensorLike = None,
    page_table: TensorLike = None,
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

    `kv_len` and `q_offset` are ints, or integer tensors that broadcast to the axes before the heads. `sinks`, which
    broadcasts to `(..., H)`, is the score of one more key that every query sees, and whose value is zeros.

    With a `page_table`, `(..., n)`, `k` and `v` are pools of pages, `(pages, Hkv, P, D)`, which sequences may share. A
    sequence's `n * P` keys are those of the pages that it lists, and are read where they lie.

    `dropout_p` drops weights as `nn.Dropout` does in training, so pass 0 to evaluate. The scores are then stored.
    """
    op = "scaled_dot_product_attention"
    options = is_causal, scale, enable_gqa, (kv_len, q_offset), window_size, softcap, (cu_seqlens_q, cu_seqlens_k)
    if page_table is not None:
        queries, *pools = (float_node(op, name, each) for name, each in {"q": q, "k": k, "v": v}.items())
        require_rank(op, "q", queries, 3)
        table = checked_table(op, page_table, pools[0], queries.shape[:-3])
        pools[1] = shaped_as(op, "v", pools[1], (*pools[0].shape[:-1], *pools[1].shape[-1:]))
        # These stand for the pools while the shapes are checked.
        k, v = (Tensor(listed_pages(*by_head(pool, table, (*table.shape[:-1], pool.shape[1])))) for pool in pools)
    problem = _checked(op, {"q": q, "k": k, "v": v}, attn_mask, *options)
    rows, extra = problem.first.shape, []
    if sinks is not None:
        scores = aligned_to(op, "sinks", build.convert(float_node(op, "sinks", sinks), problem.scale.dtype), rows[:-1])
        extra = [build.broadcast(build.reshape(scores, (*scores.shape, 1)), rows)]
    grouped = _in_groups(problem, *extra)
    if page_table is not None:
        (grouped[1], listed), (grouped[2], _) = (by_head(pool, table, grouped[0].shape[:-2]) for pool in pools)
        grouped.append(listed)
    kind = Attention(capped=softcap is not None, paged=page_table is not None)
    operands = (*grouped[:6], problem.scale, problem.softcap, *grouped[6:])
    if chance := as_probability(op, "dropout_p", dropout_p):
        result = attention_from_primitives(kind, *operands, drop=lambda weights: dropped(weights, chance))
    else:
        result = attention.make(operands, kind)
    return rounded(build.reshape(result, (*rows, result.shape[-1])), problem.dtype)


def attention_weights(
    q: TensorLike,
    k: TensorLike,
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
    """The weights that `scaled_dot_product_attention` gives the keys, `(..., H, Lq, Lk)`. A row sums to 1 or is 0."""
    options = is_causal, scale, enable_gqa, (kv_len, q_offset), window_size, softcap, (cu_seqlens_q, cu_seqlens_k)
    problem = _checked("attention_weights", {"q": q, "k": k}, attn_mask, *options)
    queries, keys, bias, first, stop = _in_groups(problem)
    first, stop = (build.reshape(end, (*end.shape, 1)) for end in (first, stop))
    keys = build.widen(keys)
    if kv_len is not None:
        # A NaN in a row that is not filled would reach the gradient of the queries.
        keys = build.where(build.positions(keys.shape, -2) < build.reduce(stop, "maximum", [-2]), keys, 0)
    scores = products.matmul(queries, build.transpose(keys)) * problem.scale
    if softcap is not None:
        scores = tanh(scores / problem.softcap) * problem.softcap
    key = build.positions(scores.shape, -1)
    weights = composites.softmax(build.where((key >= first) & (key < stop), scores + bias, -np.inf), axis=key.ndim - 1)
    return rounded(build.reshape(weights, problem.bias.shape), problem.dtype)
