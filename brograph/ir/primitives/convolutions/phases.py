"""Transposed convolution, one phase of its taps at a time.

Each phase is a convolution of stride 1, so no zeros are put between the elements of the image. Phases with equally many
taps run as further output channels of one convolution, and along an axis there are at most two kinds.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from brograph.ir import build
from brograph.ir.lengths import Length, Shape, maximum, product
from brograph.ir.node import Node
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.sliding import Slide, interleave, merge_axes, padded

Convolve: TypeAlias = Callable[[Node, Node, Sequence[Slide], int], Node]

# A depthwise phase of up to this many taps is written out, and fuses into one map with the interleaving.
_UNROLLED_TAPS = 9


class _Phases(NamedTuple):
    """A run of phases that have the same number of taps."""

    first: int
    number: int
    taps: int


def by_phases(y: Node, weight: Node, slides: Sequence[Slide], groups: int, lengths: Shape, convolve: Convolve) -> Node:
    kinds = [kinds_of_phase(slide) for slide in slides]
    parts = [_phase_sums(y, weight, slides, groups, lengths, chosen, convolve) for chosen in itertools.product(*kinds)]
    for axis, each in reversed(list(enumerate(kinds))):
        parts = [build.concat(parts[at : at + len(each)], 2 * axis + 2) for at in range(0, len(parts), len(each))]
    (result,) = parts
    for axis, (slide, length) in enumerate(zip(slides, lengths, strict=True), 1):
        result = interleave(result, axis, slide, length)
    return result


def kinds_of_phase(slide: Slide) -> list[_Phases]:
    taps, longer = divmod(slide.size, slide.period)
    kinds = _Phases(0, longer, taps + 1), _Phases(longer, slide.period - longer, taps)
    return [kind for kind in kinds if kind.number and kind.taps]


def _phase_sums(
    y: Node,
    weight: Node,
    slides: Sequence[Slide],
    groups: int,
    lengths: Shape,
    chosen: Sequence[_Phases],
    convolve: Convolve,
) -> Node:
    """`(N, turns, phases, turns, phases, ..., C)`, for the chosen phases of each axis."""
    rank = len(slides)
    inputs, outputs = weight.shape[-2], weight.shape[-1] // groups
    for axis, (slide, kind) in reversed(list(enumerate(zip(slides, chosen, strict=True)))):
        used = build.narrow(weight, axis, kind.first, (kind.taps - 1) * slide.period + kind.number)
        weight = build.narrow(
            patches(used, axis, [Slide(kind.number, slide.period)]), axis, kind.taps - 1, kind.taps, -1
        )
    steps, crops = [], []
    for slide, kind, length, given in zip(slides, chosen, lengths, y.shape[1:-1], strict=True):
        first, turns = slide.turns(length)
        before = (kind.taps - 1) * slide.lag - first
        steps.append(Slide(kind.taps, 1, slide.lag, maximum(before, 0), maximum(first + turns - given, 0)))
        crops.append((maximum(-before, 0), turns))
    is_depthwise = groups > 1 and inputs == outputs == 1 and any(slide.stride > 1 for slide in slides)
    if is_depthwise and math.prod(kind.taps for kind in chosen) <= _UNROLLED_TAPS:
        return _written_out(padded(y, 1, steps), weight, steps, crops)

    weight = build.reshape(weight, (*weight.shape[:-1], groups, outputs))
    taps, phases = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    weight = build.permute(weight, (*taps, 2 * rank + 2, 2 * rank + 1, *phases, 2 * rank))
    weight = build.reshape(weight, (*weight.shape[: rank + 1], product(weight.shape[rank + 1 :])))
    sums = convolve(y, weight, steps, groups)
    for axis, crop in enumerate(crops, 1):
        sums = build.narrow(sums, axis, *crop)
    sums = build.reshape(sums, (*sums.shape[:-1], groups, *(kind.number for kind in chosen), inputs))
    pairs = (each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1))
    return merge_axes(build.permute(sums, (0, *pairs, rank + 1, 2 * rank + 2)), 2 * rank + 1)


def _written_out(y: Node, weight: Node, steps: Sequence[Slide], crops: Sequence[tuple[Length, Length]]) -> Node:
    """The sums of a depthwise `weight` of `(taps, phases, taps, phases, ..., 1, C)` over a padded image."""
    # Reshaped before they are sliced, since fusion stores what is read through many reshapes.
    y = build.reshape(y, (y.shape[0], *(each for length in y.shape[1:-1] for each in (length, 1)), y.shape[-1]))
    weight = build.reshape(weight, (1, *weight.shape[:-2], y.shape[-1]))
    terms = []
    for taps in itertools.product(*(range(step.size) for step in steps)):
        cells, factors = y, weight
        for axis, tap, step, (start, turns) in zip(range(1, y.ndim - 1, 2), taps, steps, crops, strict=True):
            cells = build.narrow(cells, axis, start + tap * step.dilation, turns)
            factors = build.narrow(factors, axis, tap, 1)
        terms.append(cells * factors)
    return sum(terms[1:], terms[0])
