"""Depthwise convolution with the channels first. With no inputs to share loads among, neighbouring lines share them."""

from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, lower_epilogue
from brograph.codegen.kernels.loops.lowering import without_dividing_lanes
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir import lengths
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, minimum, product, round_up
from brograph.ir.node import Node
from brograph.ir.schedule.groups import Group

# What a unit of work stages stays in the L1 cache.
_STAGED_BYTES = 2**14
_MOST_ROWS = 10
_THIN_VECTORS = 5
# Multiply-adds that are worth handing to another thread, and what moving a value in and out costs in those.
_TASK_PRODUCTS = 2**17
_MOVE_PRODUCTS = 16


@dataclass(frozen=True)
class Stencil(KernelSpec):
    ops: tuple[Op, ...]
    # The op that gives the operand at `column` of `line` of `plane`.
    operand: int
    vector: Type
    # The lines of the filter, and of each tile that there is code for.
    height: int
    heights: tuple[int, ...]
    # Down and across.
    strides: tuple[int, int]
    # For each plane of the operand.
    outputs: int
    # The width of a tile of a thin image, or 0 if it cannot be one.
    thin_vectors: int

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.vector.lanes, target)
        entry, roots = Scope(emitter), effects(self.ops)
        entry.hoist([*roots, self.operand])
        scopes = {"entry": entry}
        for name, around in (("plane", "entry"), ("line", "plane")):
            scopes[name] = scopes[around].inside(**{name: Register(f"%{name}")})
            scopes[name].hoist([self.operand])
        reads = {}
        for part in emitter.parts("image_width"):
            scope = scopes["line"].in_vector_loop("column", "column", part)
            scope.hoist([self.operand])
            value = scope.vector(scope.values[self.operand], self.vector.dtype)
            reads[part] = scope.take(), value
        row, step = epilogue(entry, roots, 1)
        code = {name: scope.take() for name, scope in scopes.items()}
        return emitter.render("stencil", code=code, reads=reads, row=row, step=step)


def lower_stencil(group: Group, node: Node, target: Target) -> Launch:
    (x, weight), (down, across) = node.operands, node.attributes.slides
    (batch, groups, image_height, image_width), (lines, width) = x.shape, node.shape[2:]
    line = lengths.index("plane", batch * groups) * image_height + lengths.index("line", image_height)

    def build(count: Length, span: Length) -> tuple[KernelBody, list[int]]:
        body = KernelBody(group, ("plane", "line", "column", "outer", "inner", "lane"))
        operand = body.value(x, line * image_width + loop_index("column", image_width))
        lower_epilogue(body, [node], (count, span))
        return body, [operand]

    body, (operand,), _, span = without_dividing_lanes(build, node.size)
    lanes, itemsize, outputs = target.lanes(node.dtype), node.dtype.itemsize, estimate(weight.shape[-1])
    lanes //= 2 if lanes > 8 and lengths.at_most(width, lanes // 2) else 1
    spare = 1 + ("fma" not in target.features)
    rows = estimate(even_blocks(estimate(lines), min(target.registers - down.size - spare, _MOST_ROWS), 1))
    last = (lines - 1) % rows + 1
    heights = {last, rows} if isinstance(last, int) else {-(-rows // 4), -(-rows // 2), rows}
    strides, vector = (down.stride, across.stride), Type(node.dtype, lanes)
    thin_vectors = 0 if lengths.at_most(down.size // 2 + 1, image_height) else _THIN_VECTORS
    spec = Stencil(tuple(body.ops), operand, vector, down.size, tuple(sorted(heights)), strides, outputs, thin_vectors)

    margin = round_up(maximum(across.before, 0), lanes)
    read = round_up(width, lanes) * across.stride + across.reach - 1 - across.before
    pitch = margin + round_up(maximum(maximum(image_width, read), 1), lanes)
    band = even_blocks(lines, maximum(_STAGED_BYTES // (pitch * itemsize * down.stride * rows), 1) * rows, rows)
    bands, staged_lines = ceil_div(lines, band), (band - 1) * down.stride + down.size
    units = product((batch, groups, bands, minimum(width, 1)))
    unit_products = band * pitch * (outputs * down.size * across.size // across.stride + _MOVE_PRODUCTS)
    per_task = maximum(_TASK_PRODUCTS // unit_products, 1)
    overrun = max(thin_vectors, 1) * lanes
    offsets, scratch = scratch_regions(
        staged=(staged_lines * pitch + overrun) * itemsize, results=(band * width + overrun) * itemsize
    )
    sizes = {"image_width": image_width, "width": width, "pitch": pitch, "taps": across.size}
    sizes |= {"dilation": across.dilation, "margin": margin}
    arguments: dict[str, Pointer | Length] = {"weights": Pointer(without_reshapes(weight)), "groups": groups}
    arguments |= {"group_stride": product(weight.shape[1:]), "image_height": image_height, "top": down.before}
    arguments |= {"first": margin - across.before, "lines": lines, "band": band, "bands": bands}
    # A unit may end anywhere in a line of the epilogue, so that length is no constant, which could rule out a tail.
    arguments |= {"staged_size": staged_lines * pitch, "columns": span, "units": units, "units_per_task": per_task}
    return body.launch(spec, ceil_div(units, per_task), sizes, arguments | offsets, scratch)
