"""Pooling of `(planes, height, width, channels)`, where an image whose channels come first has one of those."""

from dataclasses import dataclass, replace

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import NEAR, Emitter, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, lower_epilogue
from brograph.codegen.kernels.loops.lowering import without_dividing_lanes
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum, minimum, product
from brograph.ir.primitives.reductions import identity
from brograph.ir.schedule.groups import Group

# A unit of work keeps lines of about so many bytes in the first-level cache.
_UNIT_BYTES = 2**13
# Elements combined that are worth handing to another thread.
_TASK_TERMS = 2**16


@dataclass(frozen=True)
class Pool(KernelSpec):
    ops: tuple[Op, ...]
    # The epilogue's. Bytes fill more.
    lanes: int
    vector: Type
    combine: str
    height: int
    width: int
    # How far apart the windows of a vector's lanes are.
    step: int

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        entry, roots = Scope(emitter), effects(self.ops)
        entry.hoist(roots)
        row, step = epilogue(entry, roots, 1)
        padding = self.vector.constant(identity(self.combine, self.vector.dtype))
        result = Type(self.vector.dtype, self.lanes)
        return emitter.render("pool", entry=entry.take(), row=row, step=step, padding=padding, result=result, near=NEAR)


@lowers("pool")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("pool")
    (image,), (combine, axis, down, across) = node.operands, node.attributes
    height, width = node.shape[axis : axis + 2]
    channels, itemsize = product(node.shape[axis + 2 :]), node.dtype.itemsize

    def build(lines: Length, span: Length) -> tuple[KernelBody, list[int]]:
        body = KernelBody(group, ("outer", "inner", "lane"))
        lower_epilogue(body, [node], (lines, span))
        return body, []

    body, _, _, span = without_dividing_lanes(build, node.size)
    vector = Type(node.dtype, target.vector_bytes // itemsize)
    step = across.stride if channels == 1 else 1
    spec = Pool(tuple(body.ops), target.lanes(node.dtype), vector, combine, down.size, across.size, step)

    # A unit is some whole lines of the result or a piece of one, so its results are neighbours.
    room = maximum(_UNIT_BYTES // itemsize // maximum(channels, 1), 4 * across.reach + across.stride)
    piece = even_blocks(width, room // across.stride, 1)
    pieces, lines = ceil_div(width, piece), product(node.shape[: axis + 1])
    band = maximum(room // maximum(width * across.stride, (width - 1) * across.stride + across.reach), 1)
    units = ceil_div(lines, band) * pieces * minimum(channels, 1)
    pitch = ((piece - 1) * across.stride + across.reach) * channels
    per_task = maximum(_TASK_TERMS // maximum(band * pitch * (down.size + across.size), 1), 1)
    # Lines are read and written in whole vectors, past their ends.
    slack = vector.lanes * (step + 1)
    offsets, scratch = scratch_regions(
        padding=(pitch + slack) * itemsize,
        staged=(band * pitch + slack) * itemsize,
        results=(band * piece * channels + slack) * itemsize,
    )
    # Unless the windows skip pixels of several channels, a line is one run of vectors.
    is_one_run = channels == 1 or across.stride == 1
    sizes: dict[str, Length] = {"channels": channels, "height": height}
    sizes |= {"image_height": image.shape[axis], "image_line": image.shape[axis + 1] * channels}
    sizes |= {"tap": across.dilation * channels, "hop": across.stride * channels}
    arguments: dict[str, Pointer | Length] = {"image": Pointer(without_reshapes(image)), "image_size": image.size}
    arguments |= {"top": down.before, "line_stride": down.stride, "line_dilation": down.dilation}
    arguments |= {"side": across.before * channels, "reach": across.reach * channels, "is_one_run": int(is_one_run)}
    arguments |= {"lines": lines, "width": width, "band": band, "piece": piece, "pieces": pieces, "pitch": pitch}
    # A unit may end anywhere in a line of the epilogue, so that length is no constant, which could rule out a tail.
    arguments |= {"columns": span, "units": units, "units_per_task": per_task} | offsets
    # Unlike a product, a pool keeps subnormals.
    return replace(body.launch(spec, ceil_div(units, per_task), sizes, arguments, scratch), flush_subnormals=False)
