"""Ops whose results have lengths that depend on data."""

import math
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import converts, folds
from brograph.onnx.values import Array, checked_axis, require_true


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return bg.stack(bg.nonzero(x)) if x.ndim else bg.nonzero(x[None])[0][None][:0]


@folds("NonZero")
def known_non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    (chosen,) = bg.nonzero(condition.reshape((condition.size,)))
    return bg.take(x.reshape((x.size,)), chosen) if axis is None else bg.take(x, chosen, axis=axis)


def _ranks_of_slices(x: Tensor, axis: int) -> Tensor:
    """A number for each slice along `axis`, such that they compare as the slices' elements do, one after another."""
    count, slices = x.shape[axis], bg.moveaxis(x, axis, -1)

    def refined(ranks: Tensor, elements: Tensor) -> tuple[Tensor, None]:
        return bg.unique_inverse(ranks * count + bg.unique_inverse(elements).inverse_indices).inverse_indices, None

    columns = slices.reshape((math.prod(slices.shape[:-1]), count))
    return bg.scan(refined, bg.zeros(count, dtype=bg.int64), columns)[0]


@converts("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    _, first, inverse, counts = bg.unique_all(x if x.ndim == 1 else _ranks_of_slices(x, axis))
    if not sorted:
        order = bg.argsort(first)
        first, inverse, counts = first[order], bg.argsort(order)[inverse], counts[order]
    return bg.take(x, first, axis=axis), first, inverse, counts


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    def scalar(value: Tensor | None, default: Any) -> Any:
        return default if value is None else value.reshape(())

    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape[2] != 4:
        raise ValueError(f"needs boxes (images, N, 4) and scores (images, classes, N), not {boxes.shape, scores.shape}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        corners = bg.concat([first - second / 2, first + second / 2], axis=2)
    else:
        corners = bg.concat([bg.minimum(first, second), bg.maximum(first, second)], axis=2)
    limit = bg.asarray(scalar(overlap, 0.0))
    require_true((limit >= 0) & (limit <= 1), "iou_threshold must be from 0 to 1")
    kept = bg.nms(corners[:, None], scores, limit, score_threshold=scalar(threshold, None), max_boxes=scalar(most, 0))
    classes, count = (bg.maximum(length, 1) for length in scores.shape[1:])
    return bg.stack([kept // count // classes, kept // count % classes, kept % count], axis=1)
