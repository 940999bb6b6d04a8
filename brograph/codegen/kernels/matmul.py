"""Matrix products with an elementwise epilogue. Several of one shape may feed it, as in a gate."""

from dataclasses import dataclass
from typing import NamedTuple

from brograph.codegen.body import Body, loop_index
from brograph.codegen.emit import Emitter, Form, Scope, Value, effects
from brograph.codegen.kernels.tiles import Multiply, Pack, Tile, choose_tile
from brograph.codegen.target import Target
from brograph.codegen.units import SCRATCH_HEADER, Kernel, Launch, Op, Pointer, Unit
from brograph.ir import lengths
from brograph.ir.buffer import Panels
from brograph.ir.groups import Group
from brograph.ir.lengths import Length, ceil_div, maximum, product, round_up
from brograph.ir.node import Node
from brograph.ir.passes.fold import packable

# A panel is read from memory once for each block of rows, and a right side that is no weight is packed as often.
_BLOCK_ROWS = 128
# So much of a panel stays in the L2 cache, beside the next part and the block's rows.
_DEPTH_BLOCK = 512
# Multiply-adds that are worth handing to another thread.
_TASK_PRODUCTS = 2**17


class Product(NamedTuple):
    multiply: Multiply
    # None for a weight, which is packed already.
    pack: Pack | None
    # The ops that give where this batch entry's two matrices start.
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Matmul:
    ops: tuple[Op, ...]
    tile: Tile
    products: tuple[Product, ...]

    def callees(self) -> tuple[Unit, ...]:
        return tuple(unit for each in self.products for unit in (each.multiply, each.pack) if unit is not None)

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.tile.lanes, target)
        roots = effects(self.ops)
        entry = Scope(emitter)
        entry.hoist(roots)
        batch = entry.inside(outer=Value("%outer"))
        batch.hoist([*roots, *(start for each in self.products for start in each.starts)])
        starts = [[batch.values[start].text for start in each.starts] for each in self.products]
        row, step = epilogue(batch, roots, len(self.products))
        return emitter.render(
            "matmul", entry=entry.take(), batch=batch.take(), starts=starts, row=row, step=step, header=SCRATCH_HEADER
        )


def epilogue(batch: Scope, roots: list[int], products: int) -> tuple[str, dict[str, str]]:
    """The code for a row of results, and for each part of its vector loop, where `%product<n>.<part>` are given."""
    row = batch.inside(inner=Value("%inner"))
    row.hoist(roots)
    steps = {}
    for part in batch.emitter.parts("columns"):
        given = {f"product{n}": Value(f"%product{n}.{part}", Form.VARYING) for n in range(products)}
        step = row.in_vector_loop("lane", "lane", part, **given)
        step.run(roots)
        steps[part] = step.take()
    return row.take(), steps


def lower_epilogue(body: Body, products: list[Node]) -> None:
    """Adds the group's roots and stores to `body`, at row `inner` and column `lane` of batch entry `outer`."""
    *batch, rows, columns = products[0].shape
    row = lengths.index("outer", product(batch)) * rows + lengths.index("inner", rows)
    position = row * columns + loop_index("lane", columns)
    for number, node in enumerate(products):
        body.roots[node] = body.add("given", node.dtype, detail=f"product{number}")
    for root in body.group.roots:
        if root not in body.roots:
            body.compute(root, position)
    for root in body.group.writes:
        body.store_root(root, position)


def matrix_operand(body: Body, node: Node, position: int) -> tuple[Pointer, int, Length, Length]:
    """An operand's buffer, the op that gives where the batch entry starts in it, and its two last strides."""
    base, layout = body.group.strided[node, position]
    batch = layout.leading(len(layout.shape) - 2)
    start = batch.at(lengths.index("outer", product(batch.shape))) - layout.offset
    # Along an axis of length 1 any stride will do, and 1 selects the fastest code.
    down, across = (1 if layout.shape[axis] == 1 else layout.strides[axis] for axis in (-2, -1))
    return Pointer(base, layout.offset), body.integer(start), down, across


def lower(group: Group, target: Target) -> Launch:
    nodes = group.named("matmul")
    *batch, rows, columns = nodes[0].shape
    dtype = nodes[0].dtype
    tile = choose_tile(columns, dtype, target)
    body = Body(group, ("outer", "inner", "lane"))
    products = []
    arguments: dict[str, Pointer | Length] = {}
    for n, node in enumerate(nodes):
        left, left_start, row_stride, step = matrix_operand(body, node, 0)
        right, right_start, depth_stride, column_stride = matrix_operand(body, node, 1)
        stored, weight = node.operands[1].dtype, packable(node.operands[1])
        if weight is not None and weight[0] is right.node:
            right = Pointer(right.node, 0, Panels(tile.width, transposed=weight[1]))
            multiply, pack = Multiply(tile, stored, step == 1, prefetch=True), None
        else:
            multiply = Multiply(tile, dtype, step == 1, prefetch=False)
            pack = Pack.for_strides(tile, stored, depth_stride, column_stride)
            arguments |= {f"depth_stride{n}": depth_stride, f"column_stride{n}": column_stride}
        products.append(Product(multiply, pack, (left_start, right_start)))
        depth = node.operands[0].shape[-1]
        arguments |= {f"left{n}": left, f"row_stride{n}": row_stride, f"step{n}": step, f"right{n}": right}
        arguments |= {f"depth{n}": depth, f"depth_block{n}": even_blocks(depth, _DEPTH_BLOCK, tile.lanes)}
    lower_epilogue(body, nodes)

    block_rows = even_blocks(rows, round_up(_BLOCK_ROWS, tile.rows), tile.rows)
    blocks, panels = ceil_div(rows, block_rows), ceil_div(columns, tile.width)
    units = product(batch) * blocks * panels
    unit_products = block_rows * tile.width * maximum(lengths.total(node.operands[0].shape[-1] for node in nodes), 16)
    per_task = maximum(_TASK_PRODUCTS // unit_products, 1)
    arguments |= {"rows": rows, "block_rows": block_rows, "blocks": blocks, "panels": panels}
    arguments |= {"units": units, "units_per_task": per_task}
    scratch = SCRATCH_HEADER + (block_rows * len(nodes) + _DEPTH_BLOCK) * tile.width * dtype.itemsize
    spec = Matmul(tuple(body.ops), tile, tuple(products))
    return body.launch(spec, ceil_div(units, per_task), {"columns": columns}, arguments, scratch)


def even_blocks(length: Length, largest: Length, multiple: int) -> Length:
    """The size, a positive multiple of `multiple`, that cuts `length` into the fewest blocks and makes them alike."""
    length = maximum(length, 1)
    return round_up(ceil_div(length, ceil_div(length, largest)), multiple)
