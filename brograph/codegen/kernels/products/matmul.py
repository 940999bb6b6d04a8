"""Matrix products with an elementwise epilogue. Several of one shape may feed it, as in a gate."""

import itertools
from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, is_at_most, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, epilogue_lanes, lower_epilogue, wanted_rows
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.quantized import IntegerMultiply, tile_of_panels
from brograph.codegen.kernels.products.sides import (
    MAX_DEPTH_BLOCK,
    STREAMED_ROWS,
    Product,
    has_encoded_matrix,
    lower_product,
    staging_of,
)
from brograph.codegen.kernels.products.tiles import MAX_PAIRED_DEPTH, MAX_ROWS, Pack, Tile, choose_tile, tile_of_width
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer, Unit
from brograph.ir import dtypes, lengths
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum, minimum, product, round_up
from brograph.ir.node import Node
from brograph.ir.primitives.bytes import PAIRED_COLUMNS
from brograph.ir.primitives.indexed import entries
from brograph.ir.primitives.shorts import PART
from brograph.ir.schedule.groups import Group

# A panel is read from memory once for each block of rows, and a right side that is no weight is packed as often.
_BLOCK_ROWS = 128
_PACKING_BLOCK_ROWS = 256
# A task that copies its left side uses the copy for this many columns, or for more if that leaves so many tasks.
_STAGED_COLUMNS = 256
_STAGING_TASKS = 16
# Blocks are smaller where that is needed to keep many threads busy to the end.
_MIN_BLOCK_ROWS = 64
_ENOUGH_UNITS = 32
_FEW_UNITS = 4
# The most columns of a unit whose right side is packed by rows, is streamed, or is quickly multiplied.
_PACKED_SPAN = 64
_STREAMED_SPAN = 1024
_SHALLOW_SPAN = 64
_SHALLOW = 128
# Multiply-adds that are worth handing to another thread.
_TASK_PRODUCTS = 2**17
# Of the buffers that an epilogue touches, so many are fetched ahead.
_MAX_WANTED = 4
# Where that may not be the dtype of the left side.
_MULTIPLIED_AS = {"short_matmul": dtypes.int16, "integer_matmul": dtypes.int8, "indexed_integer_matmul": dtypes.int8}


@dataclass(frozen=True)
class Matmul(KernelSpec):
    ops: tuple[Op, ...]
    tile: Tile
    products: tuple[Product, ...]
    # Of the epilogue.
    lanes: int
    # For each product, if there may turn out to be only one row and all have a wider tile for that.
    for_one_row: tuple[IntegerMultiply, ...] = ()
    # Whether an index chooses each row's right side.
    is_indexed: bool = False

    def callees(self) -> tuple[Unit, ...]:
        units = (
            (each.multiply(self.tile), each.right.pack, each.right.stream, *each.left.shorten) for each in self.products
        )
        return tuple(filter(None, itertools.chain(*units, self.for_one_row)))

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        roots = effects(self.ops)
        entry = Scope(emitter)
        entry.hoist(range(len(self.ops)))
        batch = entry.inside(outer=Register("%outer"), choice=Register("%choice"))
        batch.hoist([*roots, *(start for each in self.products for start in each.starts.values())])
        code = [_product_code(batch, n, each) for n, each in enumerate(self.products)]
        row, step = epilogue(batch, roots, len(self.products))
        corners, wanted = wanted_rows(batch, "%rows.start", "%second_row", "%columns.start")
        # Rows of bytes lie close enough together for the CPU to fetch them by itself.
        wanted = [each for each in wanted if each[0].dtype.itemsize > 1]
        values = {"code": code, "row": row, "step": step, "corners": corners, "wanted": wanted[:_MAX_WANTED]}
        limits = {"max_rows": MAX_ROWS, "paired_columns": PAIRED_COLUMNS, "streamed_rows": STREAMED_ROWS}
        limits["part"] = PART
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


def _unit(nodes: list[Node], products: list[Product], tile: Tile) -> tuple[Length, Length]:
    """The rows and the columns of a unit of work. Spans of several panels make longer runs of memory."""
    *batch, rows, columns = nodes[0].shape
    rights, depth = [each.right for each in products], lengths.total(node.operands[0].shape[-1] for node in nodes)
    panels, all_rows = maximum(ceil_div(columns, tile.width), 1), product(batch) * rows
    widest: Length = 1
    is_streamed = all(right.stream for right in rights) * is_at_most(rows, STREAMED_ROWS)
    if any(right.pack for right in rights):
        stages = any(each.left.is_staged for each in products)
        least, most = _BLOCK_ROWS, _BLOCK_ROWS if stages else _PACKING_BLOCK_ROWS
        if all(isinstance(right.pack, Pack) and right.pack.order == "columns" for right in rights):
            widest = maximum(_PACKED_SPAN // tile.width, is_streamed * (_STREAMED_SPAN // tile.width))
    else:
        least, most = _MIN_BLOCK_ROWS, _BLOCK_ROWS
        if nodes[0].name == "short_matmul":
            # A block is rounded by each task that has a part of it, so it is better to have more blocks.
            most, widest = least, maximum(_SHALLOW_SPAN // tile.width, 1)
        elif all(each.right.panel == "packed" and each.dot.depth == 1 for each in products):
            widest = maximum(is_at_most(depth, _SHALLOW) * (_SHALLOW_SPAN // tile.width), 1)
    least_rows = minimum(maximum(all_rows * panels // _FEW_UNITS, 2 * tile.rows), least)
    wanted = minimum(maximum(all_rows * panels // (widest * _ENOUGH_UNITS), least_rows), most)
    block_rows = even_blocks(rows, round_up(wanted, tile.rows), tile.rows)
    bands = maximum(product(batch) * ceil_div(rows, block_rows), 1)
    # An even number of spans, since a few units would otherwise leave one of two threads idle.
    wanted_units = _FEW_UNITS - is_streamed * (_FEW_UNITS - 2)
    spans = maximum(ceil_div(panels, widest), ceil_div(wanted_units, bands))
    spans += spans % 2 * is_at_most(bands, wanted_units - 1)
    return block_rows, ceil_div(panels, spans) * tile.width


def _most_shards(rows: Length, row_products: Length, units: Length, tile: Tile) -> Length:
    worth = rows * row_products * units // (2 * _TASK_PRODUCTS)
    return maximum(minimum(worth, maximum(rows // (2 * tile.rows), 1) * units), 1)


def _for_one_row(products: list[Product], tile: Tile) -> tuple[IntegerMultiply, ...]:
    routines = [each.multiply(tile) for each in products]
    wide = [each.for_one_row for each in routines if isinstance(each, IntegerMultiply) and each.for_one_row]
    return tuple(wide) if len(wide) == len(routines) else ()


@lowers("matmul")
def lower(group: Group, target: Target) -> Launch:
    nodes = group.products
    *batch, rows, columns = nodes[0].shape
    dtype = nodes[0].dtype
    is_short = nodes[0].name == "short_matmul"
    dot = choose_dot(_MULTIPLIED_AS.get(nodes[0].name, nodes[0].operands[0].dtype), target)
    if is_short:
        tile = tile_of_width(lengths.estimate(nodes[0].operands[1].shape[-1]), dot, target)
    elif has_encoded_matrix(nodes[0]):
        tile = tile_of_panels(dtype, dot, target)
    else:
        tile = choose_tile(columns, dot, target, lengths.at_most(product(batch) * rows, _MIN_BLOCK_ROWS))
    body = KernelBody(group, ("outer", "choice", "segment", "inner", "lane"), aligned="lane")
    products = []
    arguments: dict[str, Pointer | Length] = {}
    for n, node in enumerate(nodes):
        lowered, own = lower_product(body, node, dot, tile)
        products.append(lowered)
        arguments |= {f"{name}{n}": value for name, value in own.items()}
        if node.name == "byte_matmul" and dot.left == dot.right:
            body.roots[node] = _with_left_restored(body, node, body.add("given", dtype, detail=f"product{n}"))
    lower_epilogue(body, nodes)

    block_rows, span = _unit(nodes, products, tile)
    # With no more rows than this, each is multiplied by itself.
    single: Length = 1
    if is_indexed := nodes[0].primitive.is_indexed:
        count, _ = entries(nodes[0].attributes, nodes[0].operands[1].shape)
        arguments |= {"indices": Pointer(without_reshapes(nodes[0].operands[-1])), "last_choice": count - 1}
        single = maximum(count // 2, 1)
        block_rows += is_at_most(rows, single) * (1 - block_rows)
        arguments["one_by_one"] = is_at_most(rows, single)
    if for_one_row := () if lengths.at_most(single + 1, rows) else _for_one_row(products, tile):
        span += is_at_most(rows, single) * (for_one_row[0].tile.width - span)
    blocks, spans = ceil_div(rows, block_rows), ceil_div(columns, span)
    units = product(batch) * blocks * spans
    depth = maximum(lengths.total(node.operands[0].shape[-1] for node in nodes), 16)
    sharing: Length = 1
    if any(each.left.is_staged for each in products):
        sharing = even_blocks(spans, maximum(maximum(_STAGED_COLUMNS // span, 1), units // _STAGING_TASKS), 1)
    per_task = maximum(_TASK_PRODUCTS // (block_rows * span * depth), sharing)
    arguments |= {"rows": rows, "block_rows": block_rows, "blocks": blocks, "spans": spans}
    arguments |= {"units": units, "units_per_task": per_task}
    packed_rows = MAX_DEPTH_BLOCK + 1 if any(each.right.pack for each in products) else 0
    room = (block_rows * len(nodes) + packed_rows) * span * dtype.itemsize
    regions = {
        "room": room,
        "row_starts": block_rows * 8,
        "segment_starts": MAX_DEPTH_BLOCK * 8,
        "wanted": _MAX_WANTED * 16,
        "spare": 2 * MAX_PAIRED_DEPTH * tile.width * dtype.itemsize if dot.saturates else 0,
    }
    for n, (node, each) in enumerate(zip(nodes, products, strict=True)):
        if each.left.is_staged:
            arguments[f"staged_stride{n}"], own_regions = staging_of(group, node, each.left, block_rows, tile)
            regions |= {f"{name}{n}": size for name, size in own_regions.items()}
    offsets, scratch = scratch_regions(**regions)
    lanes = epilogue_lanes(group, tile.lanes, tile.width, columns)
    spec = Matmul(tuple(body.ops), tile, tuple(products), lanes, for_one_row, is_indexed)
    # Which of several bad indices is reported must not depend on the threads.
    shards = 1 if body.checks else _most_shards(minimum(block_rows, rows), span * depth, per_task, tile)
    sizes = {"columns": columns, "span": span}
    return body.launch(spec, ceil_div(units, per_task), sizes, arguments | offsets, scratch, shards)
