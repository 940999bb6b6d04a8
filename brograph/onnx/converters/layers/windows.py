"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import brograph as bg
from brograph.onnx.values import along, is_int, require_choice

PADDINGS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class Windows(NamedTuple):
    """Each field has an entry for each spatial axis."""

    lengths: Sequence[Any]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]
    after: Sequence[Any]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_even(self) -> bool:
        """Whether each axis has the same known padding at both ends."""
        return all(isinstance(a, int) and is_int(b, a) for a, b in zip(self.before, self.after, strict=True))

    def counts(self, ceil_mode: int = 0) -> list[Any]:
        counts = []
        for length, span, stride, before, after in zip(
            self.lengths, self.spans, self.strides, self.before, self.after, strict=True
        ):
            spare = length + before + after - span
            # ONNX Runtime rounds towards zero, so an axis that lacks less than a stride has a window.
            count = (spare + (stride - 1 if ceil_mode else bg.minimum(bg.maximum(-spare, 0), stride - 1))) // stride + 1
            # Rounding up adds no window that starts in the padding.
            counts.append(bg.minimum(count, (length + before + stride - 1) // stride) if ceil_mode else count)
        return counts

    def reach(self, counts: Sequence[Any]) -> list[Any]:
        """How far the last of `counts` windows goes beyond the end of each axis."""
        return [
            bg.maximum((count - 1) * stride + span - length - before, 0)
            for count, stride, span, length, before in zip(
                counts, self.strides, self.spans, self.lengths, self.before, strict=True
            )
        ]

    def tap(self, padded: bg.Tensor, axis: int, number: int, count: Any) -> bg.Tensor:
        """Element `number` of each of `count` windows along a spatial axis of `(N, C, ...)`."""
        first, stride = number * self.dilations[axis], self.strides[axis]
        taps = padded[along(axis + 2, slice(first, bg.maximum(first + (count - 1) * stride + 1, 0), stride))]
        return taps.reshape((*padded.shape[: axis + 2], count, *padded.shape[axis + 3 :]))


def windows(
    lengths: Sequence[Any],
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
) -> Windows:
    require_choice("auto_pad", auto_pad or "NOTSET", PADDINGS)
    rank = len(lengths)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    found = Windows(lengths, kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    if any(len(each) != rank for each in found) or min(found.strides, default=0) < 1:
        raise ValueError(f"the attributes do not fit {rank} spatial axes: {found}")
    if auto_pad in ("NOTSET", "", "VALID"):
        return found
    totals = [
        bg.maximum(((length + stride - 1) // stride - 1) * stride + span - length, 0)
        for length, stride, span in zip(lengths, found.strides, found.spans, strict=True)
    ]
    return shared_out(found, totals, auto_pad)


def shared_out(found: Windows, totals: Sequence[Any], auto_pad: str) -> Windows:
    """`found` with `totals` of padding, of which an odd one goes at the end for SAME_UPPER and else at the start."""
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (
        found._replace(before=less, after=more) if auto_pad == "SAME_UPPER" else found._replace(before=more, after=less)
    )
