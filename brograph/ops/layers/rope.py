"""Rotary position embedding.

The tables of `rope` depend on no feature and hold no constant, so equal calls in other layers share them.
"""

import math

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.primitives import elementwise as pointwise
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.support.arguments import LengthLike, as_float, as_length
from brograph.ops.support.broadcasting import aligned_to, shaped_as
from brograph.ops.support.operands import TensorLike, as_node, float_node, require_rank, rounded
from brograph.ops.support.positions import select, step_integer
from brograph.tensor.tensor import Tensor


def _turned_halves(x: Node, cos: Node, sin: Node) -> Node:
    halves = build.reshape(x, (*x.shape[:-1], 2, cos.shape[-1]))
    partners = build.reshape(build.narrow(halves, -2, 1, 2, -1), x.shape)
    return x * build.concat([cos, cos], -1) + partners * build.concat([-sin, sin], -1)


def _turned_neighbours(x: Node, cos: Node, sin: Node) -> Node:
    # Gathers keep the vectors whole, where a view of pairs would make the inner loop two elements long.
    axis, feature = x.ndim - 1, build.positions(x.shape[-1:], 0)
    cos, sin = (select(table, feature >> 1, axis) for table in (cos, sin))
    is_second = (build.positions(x.shape, axis) & 1) > 0
    return x * cos + select(x, feature ^ 1, axis) * build.where(is_second, sin, -sin)


def _turned(op: str, x: Node, cos: Node, sin: Node, interleaved: bool) -> Tensor:
    """`x * cos + partners * sin` on tables of the full width, which makes it one map along whole rows."""
    pairs, depth = cos.shape[-1], x.shape[-1]
    require_at_most(2 * pairs, depth, f"{op}: {pairs} pairs do not fit the {depth} features of x")
    features = build.widen(build.narrow(x, -1, 0, 2 * pairs))
    turn = _turned_neighbours if interleaved else _turned_halves
    turned = turn(features, build.convert(cos, features.dtype), build.convert(sin, features.dtype))
    if 2 * pairs == depth:
        return rounded(turned, x.dtype)
    whole = build.concat([build.convert(turned, x.dtype), build.narrow(x, -1, 2 * pairs, depth - 2 * pairs)], -1)
    return Tensor(whole)


def geometric_frequencies(base: float, count: Length) -> Node:
    """`base ** (-i / count)` for each `i` below `count`, in `float64`."""
    steps = build.convert(build.positions((count,), 0), dtypes.float64)
    return pointwise.exp(steps * -math.log(base) / count)


def cos_and_sin(angles: Node, dtype: dtypes.DType) -> tuple[Node, Node]:
    """Of `float64` angles. Whole turns are dropped before narrowing, so a far position is as accurate as a near one."""
    if dtype != dtypes.float64:
        angles = build.convert(angles - pointwise.round_(angles * (1 / math.tau)) * math.tau, dtype)
    return pointwise.cos(angles), pointwise.sin(angles)


def _frequencies(depth: Length, base: float, rotary_dim: LengthLike | None, inv_freq: TensorLike) -> Node:
    if inv_freq is not None:
        if rotary_dim is not None:
            raise ValueError("rope: rotary_dim cannot be used with inv_freq, whose length is the number of pairs")
        given = as_node("rope", inv_freq)
        if given.dtype != dtypes.float32:
            raise TypeError(f"rope: inv_freq must be float32, but got {given.dtype}")
        if given.ndim != 1:
            raise ValueError(f"rope: inv_freq must be 1-d, but got shape {given.shape}")
        return build.convert(given, dtypes.float64)
    if not 0 < as_float("rope", "base", base) < math.inf:
        raise ValueError(f"rope: base must be positive and finite, but got {base}")
    width = depth if rotary_dim is None else as_length("rope", "rotary_dim", rotary_dim)
    problem = f"rope: rotary_dim, by default the number of features, must be even and positive, but got {width}"
    require_at_most(1, width, problem)
    require_equal(width % 2, 0, problem)
    return geometric_frequencies(float(base), width // 2)


def rope(
    x: TensorLike,
    offset: TensorLike = 0,
    *,
    base: float = 10000.0,
    rotary_dim: LengthLike | None = None,
    inv_freq: TensorLike = None,
    interleaved: bool = False,
) -> Tensor:
    """Turns pair `i` of the features of row `t` of `x`, `(..., H, L, D)`, by `(offset + t) * inv_freq[i]` radians.

    `offset` is an int, or an integer tensor that broadcasts to the axes before the heads. `inv_freq` is `(P,)`, and
    defaults to `base ** (-i / P)` with `P = rotary_dim // 2`, where `rotary_dim` defaults to `D`. Pair `i` is features
    `i` and `i + P`, or `2 * i` and `2 * i + 1` if `interleaved`. Features from `2 * P` on are unchanged.
    """
    node = float_node("rope", "x", x)
    require_rank("rope", "x", node, 2)
    frequencies = _frequencies(node.shape[-1], base, rotary_dim, inv_freq)
    start = build.convert(step_integer("rope", "offset", offset, node.shape, 3), dtypes.float64)
    positions = start + build.convert(build.positions(node.shape, -2), dtypes.float64)
    angles = positions * build.reshape(frequencies, (*(1,) * (node.ndim - 1), frequencies.size))
    return _turned("rope", node, *cos_and_sin(angles, dtypes.computed_in(node.dtype)), interleaved)


def apply_rope(x: TensorLike, cos: TensorLike, sin: TensorLike, *, interleaved: bool = False) -> Tensor:
    """`rope` of `x`, `(..., D)`, by the tables `cos` and `sin`, `(..., P)`, which have one entry for each pair."""
    op = "apply_rope"
    node, cosines, sines = float_node(op, "x", x), float_node(op, "cos", cos), float_node(op, "sin", sin)
    require_rank(op, "x", node, 1)
    require_rank(op, "cos", cosines, 1)
    tables = {"cos": cosines, "sin": shaped_as(op, "sin", sines, cosines.shape)}
    for name, table in tables.items():
        if table.dtype not in (dtypes.float32, node.dtype):
            raise TypeError(f"{op}: {name} must be float32 or of the dtype of x ({node.dtype}), but got {table.dtype}")
    cosines, sines = (aligned_to(op, name, each, (*node.shape[:-1], each.shape[-1])) for name, each in tables.items())
    return _turned(op, node, cosines, sines, interleaved)
