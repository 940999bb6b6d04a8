"""Scores from relative positions, to use as an `attn_mask`, and statistics of attention weights."""

from brograph.ir import build
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.primitives import views
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.array.products import matmul
from brograph.ops.support.arguments import refusing_as
from brograph.ops.support.operands import TensorLike, float_node, require_rank, rounded
from brograph.tensor.tensor import Tensor

_LEAST_MASS = 1e-8


def _against_table(op: str, queries: Node, name: str, table: Node) -> Node:
    """The product of each query with each row of the table."""
    if table.dtype != queries.dtype:
        raise TypeError(f"{op}: q and {name} must share a dtype, but got {queries.dtype} and {table.dtype}")
    require_rank(op, "q", queries, 2)
    require_rank(op, name, table, 2)
    got = f"but got shapes {queries.shape} and {table.shape}"
    require_equal(queries.shape[-1], table.shape[-1], f"{op}: q and {name} must have equally many features, {got}")
    with refusing_as(op):
        return matmul(Tensor(build.widen(queries)), Tensor(build.transpose(table)))._node


def _columns(scores: Node, chosen: Node) -> Node:
    """For each query, the columns that its row of the matrix `chosen` lists."""
    return views.gather(scores, build.broadcast(chosen, scores.shape[:-2] + chosen.shape), axis=scores.ndim - 1)


def rel_pos_bias_1d(q: TensorLike, table: TensorLike) -> Tensor:
    """Transformer-XL's position scores: `out[i, j] = dot(q[i], table[Lq - 1 - i + j])`.

    `q` is `(..., Lq, D)` and `table` is `(..., R, D)`. The result is `(..., Lq, R - Lq + 1)`, and is not scaled.
    """
    op = "rel_pos_bias_1d"
    queries = float_node(op, "q", q)
    scores = _against_table(op, queries, "table", float_node(op, "table", table))
    count, rows = scores.shape[-2:]
    require_at_most(count, rows, f"{op}: table must have a row for each of the {count} queries, but has {rows}")
    shape = (count, rows - count + 1)
    chosen = build.positions(shape, 1) - build.positions(shape, 0) + (count - 1)
    return rounded(_columns(scores, chosen), queries.dtype)


def _grid_side(op: str, name: str, table: Node) -> Length:
    problem = f"{op}: {name} must be 2-d with an odd number of rows, but got shape {table.shape}"
    if table.ndim != 2:
        raise ValueError(problem)
    require_equal(table.shape[0] % 2, 1, problem)
    return (table.shape[0] + 1) // 2


def rel_pos_bias_2d(q: TensorLike, table_h: TensorLike, table_w: TensorLike) -> Tensor:
    """The position scores of SAM and ViTDet, for `q`, `(..., h * w, D)`, whose token `t` is at `y, x = divmod(t, w)`.

    `out[i, j] = dot(q[i], table_h[y[i] - y[j] + h - 1] + table_w[x[i] - x[j] + w - 1])`, for tables of `2 * h - 1` and
    `2 * w - 1` rows. It is not scaled.
    """
    op = "rel_pos_bias_2d"
    queries = float_node(op, "q", q)
    require_rank(op, "q", queries, 2)
    tables = {name: float_node(op, name, each) for name, each in (("table_h", table_h), ("table_w", table_w))}
    height, width = (_grid_side(op, name, table) for name, table in tables.items())
    *leading, count, _ = queries.shape
    require_equal(count, height * width, f"{op}: the tables are for {height} x {width} tokens, but q has {count}")
    token = build.positions((count, 1), 0)

    def along(name: str, place: Node, side: Length) -> Node:
        chosen = place - build.positions((1, side), 1) + (side - 1)
        return _columns(_against_table(op, queries, name, tables[name]), chosen)

    vertical = build.reshape(along("table_h", token // width, height), (*leading, count, height, 1))
    horizontal = build.reshape(along("table_w", token % width, width), (*leading, count, 1, width))
    return rounded(build.reshape(vertical + horizontal, (*leading, count, count)), queries.dtype)


def attention_moments(attn: TensorLike) -> tuple[Tensor, Tensor]:
    """For each of `K` keys, the sum of `attn`, `(..., h, w, K)`, over the grid, and its mean row and column.

    The results are `(..., K)` and `(..., K, 2)`, in at least `float32`. A sum of up to 1e-8 has the centroid `(0, 0)`.
    """
    op = "attention_moments"
    weights = build.widen(float_node(op, "attn", attn))
    require_rank(op, "attn", weights, 3)
    *leading, height, width, keys = weights.shape
    for side in (height, width):
        require_at_most(1, side, f"{op}: the grid must not be empty, but got shape {weights.shape}")

    def over_grid(x: Node) -> Node:
        return build.reshape(build.reduce(x, "add", [-3, -2]), (*leading, keys, 1))

    mass = over_grid(weights)
    places = (build.convert(build.positions(weights.shape, axis), weights.dtype) for axis in (-3, -2))
    moments = build.concat([over_grid(weights * place) for place in places], -1)
    is_faint = mass <= _LEAST_MASS
    centroid = build.where(is_faint, 0, moments / build.where(is_faint, 1, mass))
    return Tensor(build.reshape(mass, (*leading, keys))), Tensor(centroid)
