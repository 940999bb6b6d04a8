"""The tile transforms of Winograd's convolution. The one that gives an image has the epilogue of a product."""

from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import Emitter, Scope, effects
from brograph.codegen.kernels.blocking import scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, lower_epilogue
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum, minimum
from brograph.ir.primitives.convolutions.tiles import Matrix
from brograph.ir.schedule.groups import Group

# A unit of work is so many channels of one tile.
_BLOCK_CHANNELS = 256
_TASK_ELEMENTS = 2**14


@dataclass(frozen=True)
class Transform(KernelSpec):
    vector: Type
    matrix: Matrix
    # None if it goes from an image to tiles.
    epilogue: tuple[Op, ...] | None

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.epilogue or (), self.vector.lanes, target)
        entry, roots = Scope(emitter), effects(emitter.ops)
        entry.hoist(roots)
        row, step = epilogue(entry, roots, 1)
        terms = terms_of(self.matrix)
        return emitter.render("transform", entry=entry.take(), row=row, step=step, terms=terms, block=_BLOCK_CHANNELS)


def terms_of(matrix: Matrix) -> list[list[tuple[int, float]]]:
    """Each row's columns and factors, but for zeros. A factor of 1 comes first, where it saves the multiplication."""
    rows = ([(at, factor) for at, factor in enumerate(row) if factor] for row in matrix)
    return [sorted(row, key=lambda term: float(term[1]) != 1) for row in rows]


@lowers("to_tiles", "from_tiles")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named(group.kind)
    (source,), attributes = node.operands, node.attributes
    body = KernelBody(group, ("outer", "inner", "lane"))
    arguments: dict[str, Pointer | Length] = {"source": Pointer(without_reshapes(source))}
    if node.name == "to_tiles":
        image, tiles, step, margins = source, node, attributes.step, attributes.margins
        arguments["tiles"] = Pointer(node)
    else:
        image, tiles, step, margins = node, source, len(attributes.matrix), (0, 0)
        lower_epilogue(body, [node], (image.shape[0] * image.shape[1] * image.shape[2], image.shape[3]))
    _, height, width, channels = image.shape
    blocks = ceil_div(channels, _BLOCK_CHANNELS)
    units = tiles.shape[1] * blocks
    per_task = maximum(_TASK_ELEMENTS // maximum(tiles.shape[0] * minimum(channels, _BLOCK_CHANNELS), 1), 1)
    arguments |= {"height": height, "width": width, "step": step, "top": margins[0], "side": margins[1]}
    arguments |= {"down": attributes.grid[0], "across": attributes.grid[1], "cell_stride": tiles.shape[1] * channels}
    arguments |= {"blocks": blocks, "units": units, "units_per_task": per_task}
    offsets, scratch = scratch_regions(room=len(attributes.matrix) ** 2 * _BLOCK_CHANNELS * node.dtype.itemsize)
    vector = Type(node.dtype, target.lanes(node.dtype))
    spec = Transform(vector, attributes.matrix, None if node.name == "to_tiles" else tuple(body.ops))
    return body.launch(spec, ceil_div(units, per_task), {"columns": channels}, arguments | offsets, scratch)
