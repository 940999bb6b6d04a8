"""Depthwise convolution, and that with narrow groups. It has the epilogue of a product, and needs no padded copy."""

from collections import defaultdict
from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import Emitter, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, epilogue_lanes, lower_epilogue
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir.dtypes import DType
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, minimum, product
from brograph.ir.schedule.groups import Group

# The lines that a unit of work has staged stay in the L1 cache. A block of channels is shorter if they are many.
_RING_BYTES = 20 * 2**10
_BLOCK_BYTES = 256
_FEW_LINES = 3
_BAND_LINES = 24
_MOST_PIXELS = 12
# The weights that are held in registers at a time.
_MOST_HELD = 5
# Multiply-adds that are worth handing to another thread, and what moving a value in and out costs in those.
_TASK_PRODUCTS = 2**17
_MOVE_PRODUCTS = 16
_POINTER_BYTES = 8


@dataclass(frozen=True)
class Depthwise(KernelSpec):
    ops: tuple[Op, ...]
    vector: Type
    # Of the image. Bytes are widened as they are staged.
    stored: DType
    # The channels of a block.
    room: int
    # The neighbouring outputs that are summed together, in a register each, and so share their loads.
    pixels: int
    # Along the width.
    taps: int
    stride: int
    dilation: int
    group_width: int
    # Of the epilogue.
    lanes: int

    @property
    def meetings(self) -> list[tuple[range, list[tuple[int, list[tuple[int, int]]]]]]:
        """For each turn its taps, and the columns that they read, each with the pixels and taps that meet there."""
        turns, held = [], _held(self.taps)
        for first in range(0, self.taps, held):
            taps, reads = range(self.taps)[first : first + held], defaultdict(list)
            for pixel in range(self.pixels):
                for tap in taps:
                    reads[pixel * self.stride + tap * self.dilation].append((pixel, tap))
            turns.append((taps, sorted(reads.items())))
        return turns

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        entry, roots = Scope(emitter), effects(self.ops)
        entry.hoist(roots)
        row, step = epilogue(entry, roots, 1)
        width = self.group_width
        spreads = [[lane - lane % width + member for lane in range(self.vector.lanes)] for member in range(width)]
        return emitter.render("depthwise", entry=entry.take(), row=row, step=step, spreads=spreads)


def _held(taps: int) -> int:
    return estimate(even_blocks(taps, _MOST_HELD, 1))


def _pixels(width: Length, taps: int, target: Target) -> int:
    """How many to take at once: many, but such that the last run of a line wastes little."""
    most = min(target.registers - _held(taps) - (1 if "fma" in target.features else 2), _MOST_PIXELS)
    return min(range(most, 0, -1), key=lambda pixels: -(-estimate(width) // pixels) * (pixels + 2))


@lowers("depthwise")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("depthwise")
    (image, weight, *fill), (down, across) = node.operands, node.attributes
    batch, lines, width, channels = node.shape
    body = KernelBody(group, ("outer", "inner", "lane"))
    lower_epilogue(body, [node], (batch * lines * width, channels))
    group_width, itemsize = estimate(weight.shape[2]), node.dtype.itemsize
    vector = Type(node.dtype, max(target.lanes(node.dtype), group_width))
    pixels, lanes = _pixels(width, across.size, target), epilogue_lanes(group, vector.lanes, channels)
    most_channels = _BLOCK_BYTES // itemsize // (1 if down.reach <= _FEW_LINES else 2)
    room = estimate(even_blocks(estimate(channels), max(most_channels, lanes), lanes))
    size, stride, dilation = across[:3]
    spec = Depthwise(tuple(body.ops), vector, image.dtype, room, pixels, size, stride, dilation, group_width, lanes)

    # A rectangle has at least twice the pixels that its neighbours stage too, along each axis.
    slots, pixel_bytes = maximum(minimum(down.reach, image.shape[1]), 1), room * itemsize
    staged = maximum(_RING_BYTES // (slots * pixel_bytes) - across.reach + 1, 2 * across.reach)
    strip = even_blocks(width, maximum(staged // (across.stride * pixels), 1) * pixels, pixels)
    # Two bands, since each thread has most likely just written half of the lines.
    halves = ceil_div(lines, maximum(2 // maximum(batch, 1), 1))
    band = even_blocks(lines, maximum(minimum(halves, _BAND_LINES), 2 * (down.reach - 1) // down.stride + 1), 1)
    bands, strips, blocks = ceil_div(lines, band), ceil_div(width, strip), ceil_div(channels, room)
    units, taps = product((batch, bands, strips, blocks)), down.size * across.size * group_width
    per_task = maximum(_TASK_PRODUCTS // ((taps + _MOVE_PRODUCTS) * band * strip * room), 1)
    pitch = ((strip - 1) * across.stride + across.reach) * room
    arguments: dict[str, Pointer | Length] = {
        "image": Pointer(without_reshapes(image)),
        "weight": Pointer(without_reshapes(weight)),
        "image_height": image.shape[1],
        "image_width": image.shape[2],
        "top": down.before,
        "side": across.before,
        "line_stride": down.stride,
        "line_dilation": down.dilation,
        "reach": down.reach,
    }
    if fill:
        arguments["fill"] = Pointer(without_reshapes(fill[0]))
    arguments |= {"lines": lines, "width": width, "band": band, "bands": bands, "strip": strip, "strips": strips}
    arguments |= {"blocks": blocks, "slots": slots, "pitch": pitch, "units": units, "units_per_task": per_task}
    offsets, scratch = scratch_regions(
        weights=taps * pixel_bytes,
        sums=strip * pixel_bytes,
        table=2 * down.size * _POINTER_BYTES,
        ring=(slots + 1) * pitch * itemsize,
    )
    sizes = {"columns": channels, "kernel_height": down.size}
    return body.launch(spec, ceil_div(units, per_task), sizes, arguments | offsets, scratch)
