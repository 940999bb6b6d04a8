"""The sum or the maximum of each window of two neighbouring axes.

`pooling` has the gradient. It decomposes into `pool`, whose kernel needs no padded copy and takes any layout.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape, product
from brograph.ir.node import Array, Backward, Kind, Node, Primitive, elementwise, full, with_leading_axis
from brograph.ir.primitives.convolutions.windows import Windows, overlap_add, patches
from brograph.ir.primitives.elementwise import NUMBERS, copy, not_equal
from brograph.ir.primitives.reductions import identity
from brograph.ir.primitives.rules import each_operand, expect, expect_dtype
from brograph.ir.primitives.updates import scatter
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, merge_axes, padded

# The kernel is unrolled over each side of the window, which may be this long.
_MAX_SIDE = 32
# The search of a window of up to this many cells is written out as shifted slices, which fuse into one map.
_UNROLLED_CELLS = 9
# So is an unpadded pool of this many, which has nothing to gain from combining one axis at a time.
_MAPPED_CELLS = 4
_COMBINE = {"add": np.add, "maximum": np.maximum}


class Pool(NamedTuple):
    combine: str
    # `down` slides along this axis, and `across` along the next.
    axis: int
    down: Slide
    across: Slide


class Pooling(NamedTuple):
    """Over the last two axes."""

    combine: str
    down: Slide
    across: Slide


def _pooling_type(attributes: Pooling, x: Node) -> tuple[Shape, DType]:
    return _pooled_type(Pool(attributes.combine, x.ndim - 2, attributes.down, attributes.across), x)


def _pool_type(attributes: Pool, x: Node) -> tuple[Shape, DType]:
    expect(max(attributes.down.size, attributes.across.size) <= _MAX_SIDE, "pool", f"cannot take {attributes}", x)
    return _pooled_type(attributes, x)


def _pooled_type(attributes: Pool, x: Node) -> tuple[Shape, DType]:
    combine, axis, *slides = attributes
    expect_dtype("pool", NUMBERS, x)
    fits = all(min(slide[:3]) >= 1 for slide in slides)
    expect(fits and combine in _COMBINE and 0 <= axis < x.ndim - 1, "pool", f"cannot take {attributes}", x)
    shape = list(x.shape)
    for each, slide in enumerate(slides, axis):
        require_at_most(0, slide.after, f"pool: {slide} has a negative padding")
        # There may be no window at all.
        slide._replace(after=slide.after + slide.stride).require_fits("pool", shape[each])
        shape[each] = slide.windows(shape[each])
    return tuple(shape), x.dtype


def _pool(attributes: Any, x: Array) -> Array:
    combine, first, *slides = attributes
    for axis, slide in enumerate(slides, first):
        widths = [(slide.before, slide.after) if each == axis else (0, 0) for each in range(x.ndim)]
        cells = np.moveaxis(np.pad(x, widths, constant_values=x.dtype.type(identity(combine, x.dtype))), axis, 0)
        count = slide.windows(x.shape[axis])
        taps = [cells[start :: slide.stride][:count] for start in range(0, slide.reach, slide.dilation)]
        x = np.moveaxis(_COMBINE[combine].reduce(taps, dtype=x.dtype), 0, axis)
    return x


pool: Primitive = Primitive(
    "pool",
    Kind.KERNEL,
    _pool_type,
    _pool,
    Pool,
    lambda draw: [
        pool(draw((3, 7, 21)), combine="maximum", axis=1, down=Slide(3, 2, 1, 1, 1), across=Slide(3, 2, 1, 0, 1)),
        pool(draw((2, 5, 6, 19)), combine="add", axis=1, down=Slide(2, 1, 2, 1, 0), across=Slide(3, 2, 1, 1, 1)),
        pool(draw((4, 45), "int8", -99, 99), combine="maximum", axis=0, down=Slide(2), across=Slide(5, 1, 1, 2, 2)),
    ],
    has_epilogue=True,
)


def _reduced(combine: str, cells: Node) -> Node:
    """Of `(..., count, size, count, size)`."""
    return build.reshape(build.reduce(cells, combine, (-3, -1)), (*cells.shape[:-3], cells.shape[-2]))


def _decompose(attributes: Pooling, x: Node) -> Node:
    combine, down, across = attributes
    shape, _ = _pooling_type(attributes, x)
    if 0 in shape:
        return full(0, shape, x.dtype)
    if max(down.size, across.size) > _MAX_SIDE:
        return _reduced(combine, patches(x, x.ndim - 2, (down, across), identity(combine, x.dtype)))
    if down.size * across.size <= _MAPPED_CELLS and all(each == 0 for each in (*down[3:], *across[3:])):
        terms = [_shifted(x, (down, across), offsets, 0) for offsets in _offsets((down, across))]
        return functools.reduce(functools.partial(elementwise, combine), terms)
    return pool(x, combine=combine, axis=x.ndim - 2, down=down, across=across)


def _offsets(slides: Sequence[Slide]) -> Iterable[tuple[int, ...]]:
    return itertools.product(*(range(0, slide.reach, slide.dilation) for slide in slides))


def _shifted(x: Node, slides: Sequence[Slide], offsets: Sequence[int], padding: float) -> Node:
    """What lies at `offsets` in each window."""
    margins = []
    for axis, (slide, offset) in enumerate(zip(slides, offsets, strict=True), x.ndim - len(slides)):
        length, count, start = x.shape[axis], slide.windows(x.shape[axis]), offset - slide.before
        early = lengths.maximum(lengths.ceil_div(-start, slide.stride), 0)
        inside = lengths.minimum(lengths.ceil_div(length - start, slide.stride), count) - early
        if isinstance(inside, int) and inside > 0:
            x = build.narrow(x, axis, start + early * slide.stride, inside, slide.stride)
            margins.append((axis, early, count - early - inside))
        else:
            x = build.narrow(padded(x, axis, [slide], padding), axis, offset, count, slide.stride)
    # Padding each slice, and not the image that they share, leaves nothing that is worth storing.
    for margin in margins:
        x = build.pad(x, *margin, padding)
    return x


def winners(x: Node, largest: Node, slides: Sequence[Slide]) -> Node:
    """For each window, the row-major position in its plane of the first element that is the `largest`."""
    first, size = x.ndim - 2, product(x.shape[-2:])
    # Half as many vectors, and before AVX-512 no instruction gives the least of two int64.
    narrowest = dtypes.int32 if lengths.at_most(size, 2**31 - 1) else dtypes.int64
    nowhere = dtypes.extremes(narrowest)[1]
    grid = build.reshape(build.convert(build.positions((size,), 0), narrowest), (1,) * first + x.shape[first:])
    images = (x, identity("maximum", x.dtype)), (grid, nowhere)

    def position_if_largest(peak: Node, cell: Node, position: Node) -> Node:
        return build.where(elementwise("equal", cell, peak) | not_equal(cell, cell), position, nowhere)

    if slides[0].size * slides[1].size <= _UNROLLED_CELLS:
        terms = [
            position_if_largest(largest, *(_shifted(image, slides, starts, value) for image, value in images))
            for starts in _offsets(slides)
        ]
        found = functools.reduce(functools.partial(elementwise, "minimum"), terms)
    else:
        cells = [patches(image, first, slides, value) for image, value in images]
        found = _reduced("minimum", position_if_largest(_for_each_cell(largest), *cells))
    # The copy has them found by a map, and not inside the scatter that their gradient is.
    return build.convert(copy(found), dtypes.int64)


def _for_each_cell(pooled: Node) -> Node:
    return build.reshape(pooled, (*pooled.shape[:-1], 1, pooled.shape[-1], 1))


def _gradient(step: Backward) -> Node:
    (x,), (combine, *slides), g = step.operands, step.attributes, step.cotangent
    first = x.ndim - 2
    if combine == "maximum":
        # The winner alone gets the gradient.
        zeros, places = full(0, merge_axes(x, first).shape, x.dtype), merge_axes(winners(x, step.result, slides), first)
        return build.reshape(scatter(zeros, places, merge_axes(g, first), axis=first, combine="add"), x.shape)
    g = build.broadcast(_for_each_cell(g), (*g.shape[:-1], slides[0].size, g.shape[-1], slides[1].size))
    for axis, slide in enumerate(slides, first):
        g = overlap_add(g, Windows(axis, *slide[:3]), slide.before + x.shape[axis] + slide.after)
    for axis, slide in enumerate(slides, first):
        g = build.narrow(g, axis, slide.before, x.shape[axis])
    return g


pooling: Primitive = Primitive(
    "pooling",
    Kind.COMPOSITE,
    _pooling_type,
    None,
    Pooling,
    lambda draw: [
        pooling(draw((2, 5, 7)), combine="maximum", down=Slide(3, 2, 1, 1, 1), across=Slide(2, 1, 2, 0, 1)),
        pooling(draw((2, 5, 7)), combine="add", down=Slide(2, 1, 2, 1, 0), across=Slide(3, 2, 1, 1, 1)),
        pooling(draw((2, 40)), combine="maximum", down=Slide(2), across=Slide(33, 4, 1, 2, 0)),
    ],
    _decompose,
    gradient=each_operand(_gradient),
    batch=with_leading_axis,
)
