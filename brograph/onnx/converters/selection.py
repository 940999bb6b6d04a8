"""Ops whose results have lengths that depend on data. They compute their operands, so they cannot be traced."""

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.fallback import run_now
from brograph.onnx.registry import Call, Number, Raw, converts
from brograph.onnx.values import Array, OnnxValue, as_tensor, constant


@converts("NonZero")
def non_zero(x: Raw, *, call: Call) -> OnnxValue:
    flags = call.read(as_tensor(x) != 0)
    return constant(np.argwhere(flags).T.astype(np.int64))


@converts("Compress")
def compress(x: Tensor, condition: Raw, *, call: Call, axis: int | None = None) -> Tensor:
    chosen = np.flatnonzero(call.read(condition))
    return bg.take(x.reshape((x.size,)), chosen) if axis is None else bg.take(x, chosen, axis=axis)


def _survivors(low: Array, high: Array, candidates: Array, most: int, overlap: float) -> list[int]:
    """The boxes that are left of `candidates`, which go from best to worst, if each suppresses those it overlaps."""
    areas = np.prod(high - low, axis=1)
    kept: list[int] = []
    while candidates.size and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        kept.append(best)
        shared = np.prod(np.maximum(np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest]), 0), axis=1)
        with np.errstate(all="ignore"):
            candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > np.float32(overlap))]
    return kept


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Number = None,
    overlap: Number = None,
    threshold: Number = None,
    *,
    call: Call,
    center_point_box: int = 0,
) -> tuple[Tensor, ...]:
    def select(boxes: Array, scores: Array) -> list[Array]:
        first, second = boxes[..., :2], boxes[..., 2:]
        corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
        low, high = np.minimum(*corners), np.maximum(*corners)
        rows = []
        for image, label in np.ndindex(scores.shape[:2]):
            row = scores[image, label]
            passed = np.arange(row.size) if threshold is None else np.flatnonzero(row > threshold)
            ranked = passed[np.argsort(-row[passed], kind="stable")]
            rows += [
                (image, label, box) for box in _survivors(low[image], high[image], ranked, most or 0, overlap or 0)
            ]
        return [np.array(rows, np.int64).reshape(-1, 3)]

    return run_now(call, select, [boxes, scores])
