"""Depthwise convolution, and that with narrow groups. It has the epilogue of a product, and needs no padded copy."""

from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import Emitter, Scope, effects
from brograph.codegen.kernels.blocking import scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, epilogue_lanes, lower_epilogue
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir.dtypes import DType
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, minimum, product
from brograph.ir.schedule.groups import Group

# A unit of work takes at most so many channels, and fewer if their weights would crowd the image out of the L1 cache.
_BLOCK_CHANNELS = 256
_BLOCK_WEIGHT_BYTES = 2**14
# Multiply-adds that are worth handing to another thread.
_TASK_PRODUCTS = 2**17
_POINTER_BYTES = 8


@dataclass(frozen=True)
class Depthwise(KernelSpec):
    ops: tuple[Op, ...]
    vector: Type
    # Of the image. Bytes are widened as they are read.
    stored: DType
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
    def reads(self) -> list[int]:
        """The columns of the image that the pixels read, counted from the first."""
        return sorted({at * self.stride + tap * self.dilation for at in range(self.pixels) for tap in range(self.taps)})

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        entry, roots = Scope(emitter), effects(self.ops)
        entry.hoist(roots)
        row, step = epilogue(entry, roots, 1)
        width = self.group_width
        spreads = [[lane - lane % width + member for lane in range(self.vector.lanes)] for member in range(width)]
        return emitter.render(
            "depthwise", entry=entry.take(), row=row, step=step, spreads=spreads, room=_BLOCK_CHANNELS
        )


def _pixels(width: Length, target: Target) -> int:
    """How many to take at once: many, but such that the last run of a line wastes little."""
    most = 8 if target.registers > 16 else 6
    return min(range(1, most + 1), key=lambda pixels: -(-estimate(width) // pixels) * (pixels + 3))


@lowers("depthwise")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("depthwise")
    (image, weight, *fill), (down, across) = node.operands, node.attributes
    batch, lines, width, channels = node.shape
    body = KernelBody(group, ("outer", "inner", "lane"))
    lower_epilogue(body, [node], (batch * lines * width, channels))
    group_width, itemsize = estimate(weight.shape[2]), node.dtype.itemsize
    vector = Type(node.dtype, max(target.lanes(node.dtype), group_width))
    pixels = _pixels(width, target)
    lanes = epilogue_lanes(group, vector.lanes, channels)
    taps, stride, dilation = across[:3]
    spec = Depthwise(tuple(body.ops), vector, image.dtype, pixels, taps, stride, dilation, group_width, lanes)

    products = down.size * across.size * group_width
    block = min(max(_BLOCK_WEIGHT_BYTES // (products * itemsize * lanes), 1) * lanes, _BLOCK_CHANNELS)
    blocks, runs = ceil_div(channels, block), ceil_div(width, pixels)
    units = product((batch, lines, blocks, runs))
    per_task = maximum(_TASK_PRODUCTS // (products * pixels * maximum(minimum(channels, block), 1)), 1)
    arguments: dict[str, Pointer | Length] = {
        "image": Pointer(without_reshapes(image)),
        "weight": Pointer(without_reshapes(weight)),
        "image_height": image.shape[1],
        "image_width": image.shape[2],
        "top": down.before,
        "side": across.before,
        "line_stride": down.stride,
        "line_dilation": down.dilation,
    }
    if fill:
        arguments["fill"] = Pointer(without_reshapes(fill[0]))
    arguments |= {"lines": lines, "width": width, "block": block, "blocks": blocks, "runs": runs}
    arguments |= {"units": units, "units_per_task": per_task}
    offsets, scratch = scratch_regions(
        zeros=_BLOCK_CHANNELS * itemsize,
        sums=pixels * _BLOCK_CHANNELS * itemsize,
        table=down.size * len(spec.reads) * _POINTER_BYTES,
    )
    sizes = {"columns": channels, "kernel_height": down.size}
    return body.launch(spec, ceil_div(units, per_task), sizes, arguments | offsets, scratch)
