"""How long a convolution takes in each of its forms, counted in multiply-adds at the CPU's best rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from brograph.ir.lengths import Shape, estimate, round_up
from brograph.ir.node import Node
from brograph.ir.primitives.convolutions.convolution import slides_of
from brograph.ir.primitives.convolutions.planar import BUNDLES, best_bundle, is_stencil
from brograph.ir.sliding import Slide

# The sides that a tile of results may have in Winograd's form, for each side of the filters.
_SIDES = {2: (3, 4), 3: (2, 4)}
# The results of a tile when that form is used along one axis alone.
LINE_SIDE = 4
_LANES = 16
# Of the maps of features in networks.
_LEAST_SIDE = 7
# Reading a weight from memory.
_WEIGHT = 14
# For one value: moving it through a transform, changing its layout, and copying it.
_TRANSFORM = 32
_TURN = 24
_COPY = 9
_SHUFFLE = 3
# One term of a transform along a line, and storing one sum.
_COMBINE = 1.5
_TILE = 2
# Starting on a line of a plane, and on a plane.
_LINE = 110
_PLANE = 650


class Sizes(NamedTuple):
    slides: list[Slide]
    transposed: bool
    groups: int
    batch: int
    # The lengths of the spatial axes, and the channels of a group, of the operand and of the result.
    given: tuple[int, ...]
    made: tuple[int, ...]
    inputs: int
    outputs: int
    # Whether it is an image whose sides are only estimates.
    is_open: bool = False

    @classmethod
    def of(cls, node: Node) -> "Sizes":
        (x, weight), groups = node.operands, node.attributes.groups
        given, made = (tuple(max(estimate(length), 1) for length in each.shape[1:-1]) for each in (x, node))
        inputs, outputs = (estimate(each.shape[-1]) // groups for each in (x, node))
        slides, transposed = slides_of(node.attributes, weight), node.name == "transposed_convolution"
        is_open = x.ndim == 4 and not any(isinstance(length, int) for length in x.shape[1:-1])
        return cls(slides, transposed, groups, _batch(node.shape), given, made, inputs, outputs, is_open)

    @property
    def taps(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def turns(self) -> tuple[int, ...]:
        """Along each axis, how many times a tap is used."""
        return self.given if self.transposed else self.made


def _batch(shape: Shape) -> int:
    """One that is left open is most often a single image."""
    return shape[0] if isinstance(shape[0], int) else 1


def cost_of_turning(shape: Shape) -> int:
    return _TURN * _batch(shape) * math.prod(max(estimate(length), 1) for length in shape[1:])


def tile_sides(sizes: Sizes) -> tuple[int, ...]:
    """None unless Winograd's form applies."""
    taps, plane = sizes.slides[-1].size, sizes.slides[-2:]
    is_plain = [slide[:3] for slide in plane] == [(taps, 1, 1)] * 2 and sizes.groups == 1 and not sizes.transposed
    return _SIDES.get(taps, ()) if is_plain and all(isinstance(slide.before, int) for slide in plane) else ()


def cost_in_tiles(sizes: Sizes, side: int, is_fixed: bool = True) -> float:
    """In Winograd's form along the last two axes. Unless fixed, filters are transformed and packed at each call."""
    taps = sizes.slides[-1].size
    in_plane = sizes.batch * math.prod(-(-length // side) for length in sizes.made[-2:])
    given, made = (in_plane * math.prod(lengths[:-2]) for lengths in (sizes.given, sizes.made))
    filters = sizes.taps // taps**2 * sizes.inputs * _with_idle_lanes(sizes.outputs)
    products = filters * (max(made, _WEIGHT) + (0 if is_fixed else _TRANSFORM + 2 * _WEIGHT))
    return (side + taps - 1) ** 2 * (products + (given * sizes.inputs + made * sizes.outputs) * _TRANSFORM)


def cost_as_product(sizes: Sizes) -> float:
    pixels = sizes.batch * math.prod(sizes.turns)
    phases = math.prod(slide.period for slide in sizes.slides) if sizes.transposed else 1
    columns = _with_idle_lanes(sizes.outputs * phases) / phases
    products = sizes.taps * sizes.inputs * columns * max(pixels, _WEIGHT)
    is_padded = any(slide.before != 0 or slide.after != 0 for slide in sizes.slides)
    copied = is_padded * sizes.inputs * math.prod(sizes.given) + (1 + 2 * sizes.transposed) * sizes.outputs * math.prod(
        sizes.made
    )
    return sizes.groups * (products + sizes.batch * copied * _COPY)


def _with_idle_lanes(channels: int) -> int:
    return int(round_up(channels, _LANES))


def _hedged(cost: Callable[[Sizes], float], sizes: Sizes) -> float:
    """An open image may well be smaller than its estimate, and some forms then take far longer for each pixel."""
    if not sizes.is_open:
        return cost(sizes)
    share = min(max(1 / 3, _LEAST_SIDE / min(sizes.turns)), 1)
    given, made = (tuple(math.ceil(length * share) for length in each) for each in (sizes.given, sizes.made))
    small = sizes._replace(given=given, made=made)
    return (cost(sizes) + cost(small) * math.prod(sizes.turns) / math.prod(small.turns)) / 2


def cost_last(sizes: Sizes) -> float:
    return _hedged(_cost_last, sizes)


def _cost_last(sizes: Sizes) -> float:
    if sizes.groups > 1 and sizes.inputs == sizes.outputs and sizes.inputs in (1, 2, 4, 8) and not sizes.transposed:
        values = sizes.batch * math.prod(sizes.made) * _with_idle_lanes(sizes.groups * sizes.outputs)
        return values * (1.5 * sizes.taps * sizes.inputs + _COPY)
    return min([cost_as_product(sizes), *(cost_in_tiles(sizes, side) for side in tile_sides(sizes))])


def cost_first(sizes: Sizes) -> float:
    cost = _cost_as_stencil if _is_stencil(sizes) else partial(_cost_in_planes, best_chunk(sizes))
    return _hedged(cost, sizes)


def _is_stencil(sizes: Sizes) -> bool:
    return is_stencil(sizes.slides, sizes.transposed, sizes.inputs, sizes.outputs)


def _cost_as_stencil(sizes: Sizes) -> float:
    lines, span = sizes.made
    made = lines * round_up(span, _LANES // 2) * (1.2 * sizes.taps + _COPY)
    staged = sizes.given[0] * (_LINE / 2 + sizes.given[1] * _COPY / 2)
    return float(sizes.batch * sizes.groups * (staged + sizes.outputs * (made + _PLANE)))


def best_chunk(sizes: Sizes) -> int:
    """How many taps of the last axis Winograd's form should take at a time, or 0 if it does not pay."""
    across = sizes.slides[-1]
    if sizes.transposed or across.stride != 1 or across.size == 1 or _is_stencil(sizes):
        return 0
    chunk = across.size if across.size <= LINE_SIDE + 1 else LINE_SIDE
    return min((0, chunk), key=lambda each: _hedged(partial(_cost_in_planes, each), sizes))


def _cost_in_planes(chunk: int, sizes: Sizes) -> float:
    (down, across), (lines, span) = [Slide(1), *sizes.slides][-2:], (1, *sizes.turns)[-2:]
    made_lines = (1, *sizes.made)[-2]
    if sizes.taps == 1 and sizes.given == sizes.made:
        lines, made_lines, span = 1, 1, lines * span
    taps, halo, step, points = across.size, (across.reach - 1) // across.stride, across.stride, 0
    if chunk:
        chunks, points, step = -(-taps // chunk), LINE_SIDE + chunk - 1, LINE_SIDE
        taps, halo, span = points * chunks, chunks * across.dilation, round_up(-(-span // step), across.dilation)
    places = round_up((lines - 1) * min(span + halo, round_up(span, _LANES // 2)) + span, _LANES)
    bundle = best_bundle(sizes.outputs)
    depth = down.size * taps * sizes.inputs + _TILE * max(points, 1)
    products = depth * round_up(sizes.outputs, bundle) * BUNDLES[bundle] * max(sizes.batch * places, 2 * _WEIGHT)

    step, copies = (1, 1) if sizes.transposed else (step, min(down.stride, down.reach))
    staged_lines = (lines + (down.reach - 1) // down.stride) * copies
    place = step * (_COPY + _SHUFFLE * (step > 1)) + points * points * _COMBINE
    staged = staged_lines * (_LINE + (span + halo * -(-span // 256)) * place)
    written = made_lines * _LINE + math.prod(sizes.made) * (_COPY + _SHUFFLE * (sizes.transposed or chunk > 0))
    written += places * points * LINE_SIDE * _COMBINE
    moves = sizes.inputs * (staged + _PLANE) + sizes.outputs * (written + _PLANE)
    return float(sizes.groups * (products + sizes.batch * moves))
