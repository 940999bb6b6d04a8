"""Attention with its projections."""

from brograph.ir import build
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.array.products import linear
from brograph.ops.layers.attention import scaled_dot_product_attention
from brograph.ops.support.arguments import as_int, refusing_as
from brograph.ops.support.operands import TensorLike, float_node, require_rank
from brograph.tensor.tensor import Tensor

_OP = "multi_head_attention"


def _projected(name: str, x: Node, weight: TensorLike, bias: TensorLike) -> Node:
    with refusing_as(f"{_OP}: {name}_weight or {name}_bias"):
        return linear(Tensor(x), weight, bias)._node


def _quotient(name: str, whole: Length, part: Length, meaning: str) -> Length:
    problem = (
        f"{_OP}: the {whole} rows of {name} must be a multiple of {meaning}, which must be positive, but is {part}"
    )
    require_at_most(1, part, problem)
    require_equal(whole % part, 0, problem)
    return whole // part


def _in_heads(x: Node, heads: Length, depth: Length) -> Tensor:
    return Tensor(build.move_axis(build.reshape(x, (*x.shape[:-1], heads, depth)), -2, -3))


def multi_head_attention(
    x: TensorLike,
    q_weight: TensorLike,
    k_weight: TensorLike,
    v_weight: TensorLike,
    out_weight: TensorLike,
    attn_mask: TensorLike = None,
    *,
    num_heads: int,
    context: TensorLike = None,
    q_bias: TensorLike = None,
    k_bias: TensorLike = None,
    v_bias: TensorLike = None,
    out_bias: TensorLike = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Projects `x`, `(..., Lq, E)`, to queries and `context` (by default `x`) to keys and values, attends and projects.

    The weights are `(H * D, E)`, `(Hkv * D, Ec)`, `(Hkv * Dv, Ec)` and `(Eout, H * Dv)`, and may be quantised. `H` is
    `num_heads`, which `Hkv` must divide. `attn_mask` broadcasts to `(..., H, Lq, Lk)`.
    """
    own = float_node(_OP, "x", x)
    other = own if context is None else float_node(_OP, "context", context)
    require_rank(_OP, "x", own, 2)
    require_rank(_OP, "context", other, 2)
    if own.dtype != other.dtype:
        raise TypeError(f"{_OP}: x and context must share a dtype, but got {own.dtype} and {other.dtype}")
    q = _projected("q", own, q_weight, q_bias)
    k, v = _projected("k", other, k_weight, k_bias), _projected("v", other, v_weight, v_bias)
    heads = as_int(_OP, "num_heads", num_heads)
    depth = _quotient("q_weight", q.shape[-1], heads, "num_heads")
    shared = _quotient("k_weight", k.shape[-1], depth, "the size of a head")
    value_depth = _quotient("v_weight", v.shape[-1], shared, "the number of key heads")
    tensors = _in_heads(q, heads, depth), _in_heads(k, shared, depth), _in_heads(v, shared, value_depth)
    with refusing_as(_OP):
        y = scaled_dot_product_attention(*tensors, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True)._node
    y = build.move_axis(y, -3, -2)
    return Tensor(_projected("out", build.reshape(y, (*y.shape[:-2], heads * value_depth)), out_weight, out_bias))
