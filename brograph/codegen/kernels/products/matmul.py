"""Matrix products with an elementwise epilogue. Several of one shape may feed it, as in a gate."""

from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, epilogue_lanes, lower_epilogue, wanted_rows
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.quantized import tile_of_panels
from brograph.codegen.kernels.products.sides import MAX_DEPTH_BLOCK, Product, has_encoded_matrix, lower_product
from brograph.codegen.kernels.products.tiles import MAX_PAIRED_DEPTH, MAX_ROWS, Tile, choose_tile
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer, Unit
from brograph.ir import lengths
from brograph.ir.lengths import Length, ceil_div, maximum, product, round_up
from brograph.ir.node import Node
from brograph.ir.primitives.bytes import PAIRED_COLUMNS
from brograph.ir.schedule.groups import Group

# A panel is read from memory once for each block of rows, and a right side that is no weight is packed as often.
_BLOCK_ROWS = 128
_PACKING_BLOCK_ROWS = 256
# A task that copies its left side uses the copy for up to this many columns.
_STAGED_COLUMNS = 256
# Blocks are smaller where that is needed to keep many threads busy to the end.
_MIN_BLOCK_ROWS = 64
_ENOUGH_UNITS = 32
# Multiply-adds that are worth handing to another thread.
_TASK_PRODUCTS = 2**17
# Of the buffers that an epilogue touches, so many are fetched ahead.
_MAX_WANTED = 4


@dataclass(frozen=True)
class Matmul(KernelSpec):
    ops: tuple[Op, ...]
    tile: Tile
    products: tuple[Product, ...]
    # Of the epilogue.
    lanes: int

    def callees(self) -> tuple[Unit, ...]:
        return tuple(unit for each in self.products for unit in (each.multiply(self.tile), each.right.pack) if unit)

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        roots = effects(self.ops)
        entry = Scope(emitter)
        entry.hoist(range(len(self.ops)))
        batch = entry.inside(outer=Register("%outer"))
        batch.hoist([*roots, *(start for each in self.products for start in each.starts.values())])
        code = [_product_code(batch, n, each) for n, each in enumerate(self.products)]
        row, step = epilogue(batch, roots, len(self.products))
        corners, wanted = wanted_rows(batch, "%rows.start", "%second_row", "%columns.start")
        # Rows of bytes lie close enough together for the CPU to fetch them by itself.
        wanted = [each for each in wanted if each[0].dtype.itemsize > 1]
        values = {"code": code, "row": row, "step": step, "corners": corners, "wanted": wanted[:_MAX_WANTED]}
        limits = {"max_rows": MAX_ROWS, "paired_columns": PAIRED_COLUMNS}
        return emitter.render("matmul", entry=entry.take(), batch=batch.take(), **limits, **values)


def _product_code(batch: Scope, n: int, product: Product) -> dict[str, str]:
    code = {name: batch.values[start].text for name, start in product.starts.items()}
    scopes = {
        "row": batch.inside(inner=Register(f"%listed{n}")),
        "segment": batch.inside(segment=Register(f"%segment{n}")),
    }
    for (name, scope), start in zip(scopes.items(), product.left.tables, strict=False):
        scope.hoist([start])
        code |= {name: scope.take(), f"{name}_start": scope.values[start].text}
    return code


def _with_left_restored(body: KernelBody, node: Node, lowered: int) -> int:
    """A product of bytes, given that whose left side was lowered by 128 for an instruction that wants it signed."""
    *batch, _, columns = node.shape
    total = body.value(node.operands[2], lengths.index("outer", product(batch)) * columns + loop_index("lane", columns))
    missing = body.add("multiply", node.dtype, total, body.add("constant", node.dtype, detail=128))
    return body.add("add", node.dtype, lowered, missing)


@lowers("matmul")
def lower(group: Group, target: Target) -> Launch:
    nodes = group.products
    *batch, rows, columns = nodes[0].shape
    dtype = nodes[0].dtype
    dot = choose_dot(nodes[0].operands[0].dtype, target)
    tile = tile_of_panels(dtype, dot, target) if has_encoded_matrix(nodes[0]) else choose_tile(columns, dot, target)
    body = KernelBody(group, ("outer", "segment", "inner", "lane"))
    products = []
    arguments: dict[str, Pointer | Length] = {}
    for n, node in enumerate(nodes):
        lowered, own = lower_product(body, node, dot, tile)
        products.append(lowered)
        arguments |= {f"{name}{n}": value for name, value in own.items()}
        if node.name == "byte_matmul" and dot.left == dot.right:
            body.roots[node] = _with_left_restored(body, node, body.add("given", dtype, detail=f"product{n}"))
    lower_epilogue(body, nodes)

    panels = ceil_div(columns, tile.width)
    packs, stages = any(each.right.pack for each in products), any(each.left.is_staged for each in products)
    least, most = (
        (_BLOCK_ROWS, _BLOCK_ROWS if stages else _PACKING_BLOCK_ROWS) if packs else (_MIN_BLOCK_ROWS, _BLOCK_ROWS)
    )
    if all(each.right.panel == "in_place" for each in products):
        least = tile.rows  # There is no copy for the tiles of a block to share.
    wanted = lengths.minimum(maximum(product(batch) * rows * panels // _ENOUGH_UNITS, least), most)
    block_rows = even_blocks(rows, round_up(wanted, tile.rows), tile.rows)
    blocks = ceil_div(rows, block_rows)
    units = product(batch) * blocks * panels
    unit_products = block_rows * tile.width * maximum(lengths.total(node.operands[0].shape[-1] for node in nodes), 16)
    sharing = even_blocks(panels, _STAGED_COLUMNS // tile.width, 1) if stages else 1
    per_task = maximum(_TASK_PRODUCTS // unit_products, sharing)
    arguments |= {"rows": rows, "block_rows": block_rows, "blocks": blocks, "panels": panels}
    arguments |= {"units": units, "units_per_task": per_task}
    room = (block_rows * len(nodes) + MAX_DEPTH_BLOCK) * tile.width * dtype.itemsize
    regions = {
        "room": room,
        "row_starts": block_rows * 8,
        "segment_starts": MAX_DEPTH_BLOCK * 8,
        "wanted": _MAX_WANTED * 16,
        "spare": 2 * MAX_PAIRED_DEPTH * tile.width * dtype.itemsize if dot.saturates else 0,
    }
    for n, (node, each) in enumerate(zip(nodes, products, strict=True)):
        if each.left.is_staged:
            # An odd number of cache lines, with room for a copy that runs over.
            arguments[f"staged_stride{n}"] = stride = round_up(node.operands[0].shape[-1], 32) + 16
            regions[f"staged{n}"] = block_rows * stride * dtype.itemsize
    offsets, scratch = scratch_regions(**regions)
    spec = Matmul(tuple(body.ops), tile, tuple(products), epilogue_lanes(group, tile.lanes, tile.width, columns))
    return body.launch(spec, ceil_div(units, per_task), {"columns": columns}, arguments | offsets, scratch)
