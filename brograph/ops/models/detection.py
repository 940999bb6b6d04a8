"""What follows a detector's network."""

import math
from typing import Any

from brograph.ir import build, dtypes
from brograph.ir.lengths import minimum, product
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import reductions, views
from brograph.ir.primitives.composites import stop_gradient
from brograph.ir.primitives.control import make_loop
from brograph.ops.support.arguments import LengthLike, count_node
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.operands import TensorLike, float_node, parameter, require_rank
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.measures import positive_part, true_positions


def _survivors(corners: list[Node], alive: Node, overlap: Node, most: Node) -> Node:
    """Which boxes are kept, of rows that go from the best to the worst. Each step keeps one more of every row."""
    rows, count = alive.shape
    place = build.positions(alive.shape, 1)

    def area(left: Node, top: Node, right: Node, bottom: Node) -> Node:
        return elementwise("maximum", right - left, 0) * elementwise("maximum", bottom - top, 0)

    def with_next(alive: Node, waiting: Node, steps: Node) -> list[Node]:
        best = build.reduce(build.where(waiting, place, count), "minimum", [1])
        any_left = build.reshape(build.reduce(best, "minimum", [0]), ()) < count
        return [alive, best, steps, any_left & (steps < most)]

    def step(carries: list[Node]) -> list[Node]:
        alive, best, steps, _ = carries
        at = elementwise("minimum", best, count - 1)
        kept = [build.broadcast(views.gather(each, at, axis=1), (rows, count)) for each in corners]
        shared = area(*map(elementwise, ("maximum", "maximum", "minimum", "minimum"), kept, corners))
        is_later = place > build.broadcast(best, (rows, count))
        alive = alive & ~(is_later & (shared / (area(*kept) + area(*corners) - shared) > overlap))
        return with_next(alive, alive & is_later, steps + 1)

    alive, first_unseen, *_ = make_loop(step, with_next(alive, alive, full(0, (), dtypes.int64)))
    return alive & (place < build.broadcast(first_unseen, (rows, count)))


def nms(
    boxes: TensorLike,
    scores: TensorLike,
    iou_threshold: Any,
    *,
    score_threshold: Any = None,
    max_boxes: LengthLike | None = None,
) -> Tensor:
    """Non-maximum suppression: the indices of the boxes that no better kept box overlaps, best first.

    `boxes` is `(..., N, 4)`, as `(x1, y1, x2, y2)`, and `scores` is `(..., N)`. Two overlap if their intersection over
    their union is above `iou_threshold`. Only scores above `score_threshold` count, and the first of equals wins. Each
    row of `scores`, such as a class, keeps up to `max_boxes` of its own, and the indices are into the flattened
    `scores`. How many there are depends on data, as with `nonzero`.
    """
    corners, ranks = (
        build.widen(stop_gradient(float_node("nms", *each))) for each in (("boxes", boxes), ("scores", scores))
    )
    require_rank("nms", "scores", ranks, 1)
    if corners.ndim < 2 or corners.shape[-1] != 4:
        raise ValueError(f"nms: boxes must have shape (..., N, 4), but got {corners.shape}")
    corners = build.broadcast(aligned_to("nms", "boxes", corners, (*ranks.shape, 4)), (*ranks.shape, 4))
    overlap = parameter("nms", "iou_threshold", iou_threshold, corners.dtype)
    length = ranks.shape[-1]
    most = count_node("nms", "max_boxes", asarray(2**62 if max_boxes is None else max_boxes))

    rows = build.reshape(ranks, (product(ranks.shape[:-1]), length))
    if score_threshold is None:
        passed, count = full(length, (rows.shape[0], 1), dtypes.int64), length
    else:
        passes = rows > parameter("nms", "score_threshold", score_threshold, rows.dtype)
        rows = build.where(passes, rows, -math.inf)
        passed = build.reduce(build.convert(passes, dtypes.int64), "add", [1])
        count = positive_part(build.reshape(build.reduce(build.pad(passed, 0, 1, 0), "maximum", [0]), ()))
        count = minimum(count, length)
    if rows.shape[0] == 0 or count == 0:
        return Tensor(full(0, (0,), dtypes.int64))
    order = reductions.top_positions(rows, k=count, largest=True)
    columns = (build.reshape(build.narrow(corners, corners.ndim - 1, side, 1), rows.shape) for side in range(4))
    ranked = [views.gather(each, order, axis=1) for each in columns]
    alive = build.positions(order.shape, 1) < build.broadcast(passed, order.shape)
    kept = _survivors(ranked, alive, overlap, build.convert(most, dtypes.int64))
    indices = order + build.positions(order.shape, 0) * length
    return Tensor(select(build.reshape(indices, (indices.size,)), true_positions(kept), 0))
