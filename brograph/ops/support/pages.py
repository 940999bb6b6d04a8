"""A cache in pages: a pool `(pages, H, page length, D)`, and a table of the pages that make up each sequence."""

from brograph.ir import build
from brograph.ir.lengths import Shape
from brograph.ir.node import Node
from brograph.ir.primitives import views
from brograph.ir.requirements import require_at_most
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.operands import TensorLike, integer_node, require_rank
from brograph.ops.support.positions import checked_positions


def checked_table(op: str, page_table: TensorLike, pool: Node, batch: Shape) -> Node:
    """`(*batch, n)`, of pages that `pool` has."""
    problem = f"{op}: with a page_table, a cache must be (pages, H, page length, D), but got shape {pool.shape}"
    if pool.ndim != 4:
        raise ValueError(problem)
    require_at_most(1, pool.shape[0] * pool.shape[2], problem)
    table = integer_node(op, "page_table", page_table)
    require_rank(op, "page_table", table, 1)
    shape = (*batch, table.shape[-1])
    table = checked_positions(op, table, pool.shape[0], from_end=False)
    return build.broadcast(aligned_to(op, "page_table", table, shape), shape)


def by_head(pool: Node, table: Node, leading: Shape) -> tuple[Node, Node]:
    """Views of the two for each entry of `leading`: the batch axes, the heads, and any axis that shares a head."""
    sharing = (1,) * (len(leading) - table.ndim)
    heads = views.permute(pool, axes=(1, 0, 2, 3))
    heads = build.reshape(heads, (heads.shape[0], *sharing, *heads.shape[1:]))
    table = build.reshape(table, (*table.shape[:-1], 1, *sharing, table.shape[-1]))
    return build.broadcast(heads, (*leading, *heads.shape[-3:])), build.broadcast(table, (*leading, table.shape[-1]))
