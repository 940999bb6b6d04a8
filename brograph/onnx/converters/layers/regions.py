"""Pooling over regions of interest, as weighted gathers of whole pixels."""

import functools
import itertools
from typing import Any

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.registry import Call, converts
from brograph.onnx.values import widened


class _Bins:
    """The regions along one axis of the image, each cut into `count` bins that hold evenly spaced samples."""

    def __init__(self, start: Tensor, size: Tensor, count: int, length: Any, ratio: int) -> None:
        start, width = start[:, None], size[:, None] / count
        self.length = length
        self.samples = bg.full_like(width, ratio) if ratio > 0 else bg.ceil(width)
        self._starts, self._step = start + bg.arange(count, dtype=start.dtype) * width, width / self.samples
        self.visited, self._skipped = self.samples, bg.zeros_like(self._starts)
        if ratio <= 0:
            # These samples are over half a pixel apart, and all those outside the image are 0. Visiting only the ones
            # in it and a few beyond bounds the work, however large a region is.
            self.visited = bg.where(self.samples > 0, bg.minimum(self.samples, 2 * length + 8), 0)
            self._skipped = bg.clip(bg.floor((-1 - self._starts) / self._step) - 2, 0, self.samples - self.visited)

    def taps(self, number: Tensor | int) -> list[tuple[Tensor, Tensor]]:
        """The two pixels around one visited sample of each bin and their weights, all `(regions, count)`."""
        position = self._starts + (self._skipped + number + 0.5) * self._step
        inside = (position >= -1) & (position <= self.length)
        position = bg.clip(bg.where(inside, position, 0), 0, self.length - 1)
        low = position.astype(bg.int64)
        share = position - low.astype(position.dtype)
        return [(low, bg.where(inside, 1 - share, 0)), (bg.minimum(low + 1, self.length - 1), share)]

    def most_visited(self) -> Tensor:
        return bg.pad(bg.flatten(self.visited), (0, 1)).max().astype(bg.int64)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    call: Call,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ValueError(
            f"the mode {mode!r} or the coordinate_transformation_mode {coordinate_transformation_mode!r} is unknown"
        )
    images, channels, height, width = x.shape
    is_centred = call.node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = bg.unstack(widened(rois) * spatial_scale - (0.5 if is_centred else 0), axis=1)
    rows, columns = (
        _Bins(start, end - start if is_centred else bg.maximum(end - start, 1), count, length, sampling_ratio)
        for start, end, count, length in [(top, bottom, output_height, height), (left, right, output_width, width)]
    )
    pixels = bg.moveaxis(widened(x), 1, -1).reshape((images * height * width, channels))
    first_rows = batch_indices.astype(bg.int64)[:, None, None] * height
    combine = bg.add if mode == "avg" else bg.maximum

    def sample(row: Tensor | int, column: Tensor | int) -> Tensor:
        """`(regions, output_height, output_width, channels)`. For "max" ONNX takes the largest weighted corner."""
        corners = (
            bg.embedding((first_rows + y[:, :, None]) * width + x[:, None, :], pixels)
            * (y_weight[:, :, None] * x_weight[:, None, :])[..., None]
            for (y, y_weight), (x, x_weight) in itertools.product(rows.taps(row), columns.taps(column))
        )
        return functools.reduce(combine, corners)

    if sampling_ratio > 0:
        limits.require_count(sampling_ratio**2, limits.MAX_TAPS, "samples in a bin")
        pooled = functools.reduce(
            combine, itertools.starmap(sample, itertools.product(range(sampling_ratio), repeat=2))
        )
    else:
        # The number of samples depends on each region's size, so the loop runs for as long as any has more.
        down, across = rows.most_visited(), columns.most_visited()

        def add_sample(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            number, pooled = carry
            row, column = (each.astype(pixels.dtype) for each in (number // across, number % across))
            exists = ((row < rows.visited) & (column < columns.visited))[..., None, None]
            return number + 1, bg.where(exists, combine(pooled, sample(row, column)), pooled)

        shape = (rois.shape[0], output_height, output_width, channels)
        start = bg.zeros((), dtype=bg.int64), bg.full(shape, 0 if mode == "avg" else -bg.inf, dtype=pixels.dtype)
        _, pooled = bg.while_loop(lambda carry: carry[0] < down * across, add_sample, start)
    has_samples = ((rows.samples > 0) & (columns.samples > 0))[..., None, None]
    pooled = pooled / (rows.samples * columns.samples)[..., None, None] if mode == "avg" else pooled
    return bg.moveaxis(bg.where(has_samples, pooled, 0), -1, 1).astype(x.dtype)
