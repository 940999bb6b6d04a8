"""Rounds the right side of a product to 16-bit integers, as `ir/primitives/shorts.py` defines them."""

from dataclasses import dataclass
from typing import Any

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import Emitter, Register, Scope
from brograph.codegen.kernels.blocking import scratch_regions
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.rounding.routines import ShortenPanel
from brograph.codegen.kernels.products.sides import matrix_operand
from brograph.codegen.kernels.products.tiles import Pack, tile_of_width
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer, Unit
from brograph.ir.dtypes import float32, int16
from brograph.ir.lengths import ceil_div, maximum, minimum, product
from brograph.ir.primitives.shorts import PART
from brograph.ir.schedule.groups import Group

# A source whose columns are neighbours is read in runs of so many.
_SPAN = 64
_TASK_VALUES = 2**14


@dataclass(frozen=True)
class Shorten(KernelSpec):
    ops: tuple[Op, ...]
    # The op that gives where batch entry `outer` starts.
    start: int
    pack: Pack

    def callees(self) -> tuple[Unit, ...]:
        return self.pack, ShortenPanel(self.pack.tile)

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.pack.tile.lanes, target)
        batch = Scope(emitter).inside(outer=Register("%outer"))
        batch.hoist([self.start])
        values: dict[str, Any] = {"start": batch.values[self.start].text, "shorten": self.callees()[1], "part": PART}
        return emitter.render("shorten", batch=batch.take(), **values)


@lowers("shorten")
def lower(group: Group, target: Target) -> Launch:
    (node,), body = group.roots, KernelBody(group, ("outer",))
    (matrix,), width = node.operands, node.attributes.width
    *batch, depth, columns = matrix.shape
    pointer, start, depth_stride, column_stride = matrix_operand(body, node, 0)
    tile = tile_of_width(width, choose_dot(int16, target), target).of(float32)
    pack = Pack.for_strides(tile, matrix.dtype, depth_stride, column_stride)
    span = max(_SPAN // width, 1) * width if pack.order == "columns" else width
    parts, spans = ceil_div(depth, PART), ceil_div(columns, span)
    units, per_task = (
        product(batch) * parts * spans,
        maximum(_TASK_VALUES // maximum(span * minimum(depth, PART), 1), 1),
    )
    arguments = {"source": pointer, "depth_stride": depth_stride, "column_stride": column_stride, "depth": depth}
    arguments |= {"results": Pointer(node), "columns": columns, "panels": node.shape[-3], "panel_rows": node.shape[-2]}
    arguments |= {"parts": parts, "span": span, "spans": spans, "units": units, "units_per_task": per_task}
    offsets, scratch = scratch_regions(packed=(PART + 1) * span * float32.itemsize)
    return body.launch(
        Shorten(tuple(body.ops), start, pack), ceil_div(units, per_task), {}, arguments | offsets, scratch
    )
