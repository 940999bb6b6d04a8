"""Convolution and its transpose with the channels first. Each lane of a vector is a pixel, so any channels fill it.

Only a pass makes it, after gradients have been taken.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, estimate, product
from brograph.ir.node import Array, Float, Kind, Node, Primitive, WeightUse
from brograph.ir.primitives.convolutions.phases import kinds_of_phase
from brograph.ir.primitives.convolutions.tiles import Matrix
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.rules import expect, expect_dtype
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide

# How many output channels may be summed together, and how long a multiply-add then takes. Few share few loads.
BUNDLES = {4: 1.0, 6: 1.0, 3: 1.05, 5: 1.1, 2: 1.2, 1: 1.9}


class Planar(NamedTuple):
    # One for each spatial axis. If `transposed`, they are those of the convolution whose adjoint this is.
    slides: tuple[Slide, ...]
    transposed: bool
    # Of the result, after its batch.
    shape: Shape
    # None, or the two matrices of Winograd's form along the last axis. A tile's pixels are one dilation apart.
    matrices: tuple[Matrix, ...] = ()

    @property
    def points(self) -> int:
        return len(self.matrices[0]) if self.matrices else 1

    @property
    def side(self) -> int:
        """The results of a tile."""
        return len(self.matrices[1]) if self.matrices else 1

    @property
    def taps(self) -> tuple[int, ...]:
        """Along each axis. In Winograd's form a filter is cut into chunks, each of which is one tap at every point."""
        *others, last = (slide.size for slide in self.slides)
        return *others, -(-last // (self.points - self.side + 1))


def _planar_type(attributes: Planar, x: Node, weight: Node) -> tuple[Shape, DType]:
    slides, _, shape, matrices = attributes
    expect_dtype("planar", dtypes.WIDE_FLOATS, x, weight)
    fits = (
        x.ndim - 2 == len(shape) - 1 == len(slides) in (1, 2)
        and weight.ndim == 4
        and all(isinstance(each, int) and each >= 1 for each in (x.shape[1], shape[0], *weight.shape))
        and all(isinstance(each, int) and each >= 1 for slide in slides for each in slide[:3])
        and (not matrices or _can_be_in_tiles(attributes))
    )
    if fits:
        groups, bundles, depth, bundle = map(estimate, weight.shape)
        given, made, taps = estimate(x.shape[1]), estimate(shape[0]), attributes.points * math.prod(attributes.taps)
        fits = bundle in BUNDLES and given % groups == made % groups == 0
        fits = fits and (bundles, depth) == (-(-made // groups // bundle), given // groups * taps)
    expect(fits, "planar", f"shapes must fit {attributes}", x, weight)
    for length in shape:
        require_at_most(0, length, "planar: a length cannot be negative")
    return (x.shape[0], *shape), x.dtype


def _can_be_in_tiles(attributes: Planar) -> bool:
    if len(attributes.matrices) != 2 or attributes.transposed or attributes.slides[-1].stride != 1:
        return False
    points, side = attributes.points, attributes.side
    is_square = all(len(row) == points and any(row) for matrix in attributes.matrices for row in matrix)
    # Chunks must be whole tiles apart.
    return is_square and 1 <= side < points <= 2 * side and (attributes.taps[-1] == 1 or points == 2 * side - 1)


def _taps_by_phase(slide: Slide, transposed: bool) -> list[range]:
    step = slide.period if transposed else 1
    return [range(first, slide.size, step) for first in range(min(slide.size, step))]


def _meetings(slide: Any, tap: int, windows: int, length: int) -> tuple[slice, slice]:
    """The windows in which a tap meets an axis of `length`, and where it does."""
    start = tap * slide.dilation - slide.before
    first = max(-(start // slide.stride), 0)
    count = max(min(-((start - length) // slide.stride), windows) - first, 0)
    start += first * slide.stride
    return slice(first, first + count), slice(start, start + count * slide.stride, slide.stride)


def _planar(attributes: Any, x: Array, weight: Array) -> Array:
    slides, transposed, (made, *lengths), matrices = attributes
    if matrices:
        return _in_tiles(attributes, x, weight)
    groups, given = len(weight), x.shape[1] // len(weight)
    filters = weight.transpose(0, 1, 3, 2).reshape(groups, -1, weight.shape[2])[:, : made // groups]
    x = x.reshape(len(x), groups, given, *x.shape[2:])
    result = np.zeros((len(x), groups, made // groups, *lengths), x.dtype)
    counts, spans = (x.shape[3:], lengths) if transposed else (lengths, x.shape[3:])
    for phase in itertools.product(*(_taps_by_phase(slide, transposed) for slide in slides)):
        taps = list(itertools.product(*phase))
        own, filters = np.split(filters, [given * len(taps)], axis=2)
        for number, tap in enumerate(taps):
            windows, places = zip(*map(_meetings, slides, tap, counts, spans), strict=True)
            read, written = (windows, places) if transposed else (places, windows)
            result[(..., *written)] += np.einsum("goi,ngi...->ngo...", own[..., number :: len(taps)], x[(..., *read)])
    return result.reshape(len(x), made, *lengths)


def _in_tiles(attributes: Any, x: Array, weight: Array) -> Array:
    evaluate, interpolate = (np.array(matrix, x.dtype) for matrix in attributes.matrices)
    (*others, slide), (*leading, length) = attributes.slides, attributes.shape
    side, run, chunks = attributes.side, slide.dilation, attributes.taps[-1]
    tiles = -(-length // (side * run))
    # A run may be far longer than the line.
    used = min(run, max(length, 1))
    starts = (np.arange(tiles + chunks - 1)[:, None] * side * run + np.arange(used)).ravel() - slide.before
    read = starts + np.arange(attributes.points)[:, None] * run
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)])
    values = evaluate @ padded[..., np.where((read >= 0) & (read < x.shape[-1]), read, -1)]
    plain = Planar((*others, Slide(chunks, 1, used)), False, (*leading, tiles * used))
    pairs = zip(np.moveaxis(values, -2, 0), np.split(weight, attributes.points, axis=2), strict=True)
    results = interpolate @ np.stack([_planar(plain, *pair) for pair in pairs], axis=-2)
    results = results.reshape(len(x), *leading, side, tiles, used).swapaxes(-3, -2)
    return results.reshape(len(x), *leading, tiles * side * used)[..., :length]


def is_stencil(slides: Sequence[Slide], transposed: bool, inputs: int, outputs: int) -> bool:
    """Whether it suits the kernel for single planes, which holds a column of the filter in registers."""
    if transposed or len(slides) != 2 or inputs != 1 or outputs > 2:
        return False
    down, across = slides
    return down.stride < down.size <= 7 and down.dilation == 1 and across.stride <= 2


def best_bundle(outputs: int) -> int:
    return min(BUNDLES, key=lambda bundle: -(-outputs // bundle) * bundle * BUNDLES[bundle])


def convolve_planes(x: Node, filters: Node, attributes: Planar) -> Node:
    """`filters` is `(groups, outputs of a group, inputs of a group, *kernel)`, with any points before the inputs."""
    groups, outputs = filters.shape[0], estimate(filters.shape[1])
    rows = _in_phases(filters, attributes.slides) if attributes.transposed else _flattened(filters, 2)
    bundle = best_bundle(outputs)
    rows = build.pad(rows, 1, 0, -outputs % bundle)
    weight = build.transpose(build.reshape(rows, (groups, rows.shape[1] // bundle, bundle, rows.shape[2])))
    return planar.make((x, weight), attributes)


def _flattened(x: Node, kept: int) -> Node:
    return build.reshape(x, (*x.shape[:kept], product(x.shape[kept:])))


def _in_phases(filters: Node, slides: Sequence[Slide], kept: int = 2) -> Node:
    """Makes one axis of those from `kept` on, ordered by phase, then input, then tap. `slides` are of the last axes."""
    if not slides:
        return _flattened(filters, kept)
    slide, axis, pieces = slides[0], filters.ndim - len(slides), []
    for kind in kinds_of_phase(slide):
        used = build.narrow(filters, axis, kind.first, (kind.taps - 1) * slide.period + kind.number)
        by_phase = build.move_axis(patches(used, axis, [Slide(kind.number, slide.period)]), axis + 1, kept)
        pieces.append(_flattened(_in_phases(by_phase, slides[1:], kept + 1), kept))
    return build.concat(pieces, kept)


def _flops(node: Node) -> Length:
    x, weight = node.operands
    pixels = product((x if node.attributes.transposed else node).shape[2:])
    taps = math.prod(slide.size for slide in node.attributes.slides)
    return 2 * node.shape[0] * node.shape[1] * pixels * taps * x.shape[1] // weight.shape[0]


def _samples(draw: Any) -> list[Node]:
    def sample(image: Shape, weight: Shape, slides: list[Slide], transposed: bool, *shape: Length) -> Node:
        return planar(draw(image), draw(weight), slides=tuple(slides), transposed=transposed, shape=shape)

    evaluate = tuple(tuple(map(Float, row)) for row in [(1, 0, -1), (0, 1, 0.5), (0, -1, 1)])
    in_tiles = Planar((Slide(3, 1, 3, 2, 4),), False, (2, 29), (evaluate, evaluate[1:]))
    return [
        planar.make((draw((2, 3, 29)), draw((1, 1, 18, 2))), in_tiles),
        sample((2, 3, 5, 21), (1, 2, 18, 4), [Slide(3, 2, 1, 1, 0), Slide(2, 1, 2, 0, 1)], False, 7, 2, 20),
        sample((1, 4, 40), (2, 1, 6, 1), [Slide(3, 2, 1, 1, 1)], False, 2, 20),
        sample((1, 2, 3, 9), (1, 1, 12, 3), [Slide(2, 3), Slide(3, 2, 1, 1, 0)], True, 3, 8, 18),
    ]


# Of x (N, C, *spatial), with zeros all around it, and a weight (groups, bundles, depth, outputs of a bundle). The depth
# runs over phases, then the inputs of a group, then the phase's taps. A plain convolution has one phase, and in
# Winograd's form each point is one.
planar: Primitive = Primitive(
    "planar",
    Kind.KERNEL,
    _planar_type,
    _planar,
    Planar,
    _samples,
    flops=_flops,
    has_epilogue=True,
    weights=WeightUse.WHOLE,
    growth=6,  # Weights may be widened from 16 bits, evaluated at more points than they have taps, and padded.
)
