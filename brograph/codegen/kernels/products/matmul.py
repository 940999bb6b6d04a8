"""Matrix products with an elementwise epilogue. Several of one shape may feed it, as in a gate."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.emit.emitter import Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, lower_epilogue, wanted_rows
from brograph.codegen.kernels.products import quantized
from brograph.codegen.kernels.products.quantized import Decode, IntegerMultiply
from brograph.codegen.kernels.products.tiles import CACHE_LINE, MAX_ROWS, Multiply, Pack, Tile, choose_tile
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Launch, Op, Pointer, Unit
from brograph.ir import dtypes, lengths
from brograph.ir.buffer import Panels
from brograph.ir.dtypes import DType
from brograph.ir.indexing import Strided, without_reshapes
from brograph.ir.lengths import Length, ceil_div, maximum, product, round_up
from brograph.ir.node import Node
from brograph.ir.passes.fold import packable
from brograph.ir.quantized.storage import CHUNK, PANEL
from brograph.ir.schedule.groups import Group

# A panel is read from memory once for each block of rows, and a right side that is no weight is packed as often.
_BLOCK_ROWS = 128
_PACKING_BLOCK_ROWS = 256
# A task that copies its left side uses the copy for up to this many columns.
_STAGED_COLUMNS = 256
# A transposed left side whose lines are closer than this is read as it lies.
_NARROWEST_STAGED = 48
# A right side of at most so many bytes, that at most so many tiles of rows use, is not packed.
_IN_PLACE_BYTES = 2**22
_IN_PLACE_TILES = 3
# Blocks are smaller where that is needed to keep many threads busy to the end.
_MIN_BLOCK_ROWS = 64
_ENOUGH_UNITS = 32
# So much of a panel is multiplied by all of a block's rows at a time, and is then mostly read from the L1 cache.
_PANEL_BLOCK_BYTES = 2**15
_MAX_DEPTH_BLOCK = 512
# Decoded weights may be used only once, and then should go no further than the L1 cache.
_DECODED_DEPTH_BLOCK = 96
# Multiply-adds that are worth handing to another thread.
_TASK_PRODUCTS = 2**17
# Of the buffers that an epilogue touches, so many are fetched ahead.
_MAX_WANTED = 4


class Product(NamedTuple):
    multiply: Multiply | IntegerMultiply
    # None if the right side is read as it lies.
    pack: Pack | Decode | None
    # For floats, the ops that give where this batch entry's two matrices start.
    starts: tuple[int, ...]
    # For an indirect left side, the ops that give where row `inner` and segment `segment` of the depth start.
    tables: tuple[int, ...]
    left: DType
    # Whether the left side is first copied to scratch memory, to widen it or to bring its lines together.
    is_staged: bool = False

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.pack, Decode)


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
        batch = entry.inside(outer=Register("%outer"))
        batch.hoist([*roots, *(start for each in self.products for start in each.starts)])
        code = [_product_code(batch, n, each) for n, each in enumerate(self.products)]
        row, step = epilogue(batch, roots, len(self.products))
        corners, wanted = wanted_rows(batch)
        values = {"code": code, "row": row, "step": step, "corners": corners, "wanted": wanted[:_MAX_WANTED]}
        return emitter.render("matmul", entry=entry.take(), batch=batch.take(), max_rows=MAX_ROWS, **values)


def _product_code(batch: Scope, n: int, product: Product) -> dict[str, str]:
    starts = zip(("left_start", "right_start"), product.starts, strict=False)
    code = {name: batch.values[start].text for name, start in starts}
    scopes = {
        "row": batch.inside(inner=Register(f"%listed{n}")),
        "segment": batch.inside(segment=Register(f"%segment{n}")),
    }
    for (name, scope), start in zip(scopes.items(), product.tables, strict=False):
        scope.hoist([start])
        code |= {name: scope.take(), f"{name}_start": scope.values[start].text}
    return code


def matrix_operand(body: KernelBody, node: Node, position: int) -> tuple[Pointer, int, Length, Length]:
    """An operand's buffer, the op that gives where the batch entry starts in it, and its innermost strides."""
    base, (batch, rows, columns) = body.group.strided[node, position]
    start = batch.at(lengths.index("outer", product(batch.shape))) - batch.offset
    return Pointer(base, batch.offset), body.integer(start), rows.strides[-1], columns.strides[-1]


def packed_weight(body: KernelBody, node: Node, tile: Tile) -> tuple[Pointer, int] | None:
    """If the right side of `node` is a weight: its panels, and the op that gives where the batch entry's start."""
    weight = packable(node.operands[1])
    if weight is None or weight[0] is not body.group.strided[node, 1][0]:
        return None
    *batch, depth, columns = node.operands[1].shape
    start = lengths.index("outer", product(batch)) * depth * round_up(columns, tile.width)
    return Pointer(weight[0], 0, Panels(tile.width, transposed=weight[1])), body.integer(start)


@lowers("matmul")
def lower(group: Group, target: Target) -> Launch:
    nodes = group.products
    *batch, rows, columns = nodes[0].shape
    dtype = nodes[0].dtype
    is_plain, is_integer = nodes[0].name == "matmul", nodes[0].name == "integer_matmul"
    tile = choose_tile(columns, dtype, target) if is_plain else quantized.choose_tile(dtype, is_integer, target)
    body = KernelBody(group, ("outer", "segment", "inner", "lane"))
    products = []
    arguments: dict[str, Pointer | Length] = {}
    for n, node in enumerate(nodes):
        lowered, own = _lower_integers(node, tile) if is_integer else _lower_product(body, node, tile)
        products.append(lowered)
        arguments |= {f"{name}{n}": value for name, value in own.items()}
    lower_epilogue(body, nodes)

    panels = ceil_div(columns, tile.width)
    packs, stages = any(each.pack for each in products), any(each.is_staged for each in products)
    least, most = (
        (_BLOCK_ROWS, _BLOCK_ROWS if stages else _PACKING_BLOCK_ROWS) if packs else (_MIN_BLOCK_ROWS, _BLOCK_ROWS)
    )
    if all(isinstance(each.multiply, Multiply) and each.multiply.in_place for each in products):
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
    room = (block_rows * len(nodes) + _MAX_DEPTH_BLOCK) * tile.width * dtype.itemsize
    regions = {
        "room": room,
        "row_starts": block_rows * 8,
        "segment_starts": _MAX_DEPTH_BLOCK * 8,
        "wanted": _MAX_WANTED * 16,
    }
    for n, (node, each) in enumerate(zip(nodes, products, strict=True)):
        if each.is_staged:
            # An odd number of cache lines, with room for a copy that runs over.
            arguments[f"staged_stride{n}"] = stride = round_up(node.operands[0].shape[-1], 32) + 16
            regions[f"staged{n}"] = block_rows * stride * dtype.itemsize
    offsets, scratch = scratch_regions(**regions)
    spec = Matmul(tuple(body.ops), tile, tuple(products))
    return body.launch(spec, ceil_div(units, per_task), {"columns": columns}, arguments | offsets, scratch)


def _lower_product(body: KernelBody, node: Node, tile: Tile) -> tuple[Product, dict[str, Pointer | Length]]:
    left, left_start, row_stride, step = matrix_operand(body, node, 0)
    _, view = body.group.strided[node, 0]
    segments, run = Strided(view.columns.shape[:-1], view.columns.strides[:-1]), view.columns.shape[-1]
    segment_count = product(segments.shape)
    tables: tuple[int, ...] = ()
    if not view.is_even:
        row, segment = lengths.index("inner", node.shape[-2]), lengths.index("segment", segment_count)
        tables = body.integer(view.rows.at(row)), body.integer(segments.at(segment))

    stored = node.operands[1].dtype
    depth_block = min(_PANEL_BLOCK_BYTES // (tile.width * tile.dtype.itemsize), _MAX_DEPTH_BLOCK)
    depth_stride: Length
    pack: Pack | Decode | None
    if node.name == "quantized_matmul":
        right, right_start, depth_stride, column_stride = _packed_matrix(node), body.integer(0), 0, _row_bytes(node)
        multiply = Multiply(tile, node.dtype, step == 1, prefetch=False)
        pack, depth_block = Decode(tile, node.attributes.format), _DECODED_DEPTH_BLOCK
    elif (weight := packed_weight(body, node, tile)) is None:
        right, right_start, depth_stride, column_stride = matrix_operand(body, node, 1)
        in_place = column_stride == 1 and not tables and _is_read_in_place(node, tile)
        multiply = Multiply(tile, node.dtype, step == 1, prefetch=False, indirect=bool(tables), in_place=in_place)
        pack = None if in_place else Pack.for_strides(tile, stored, depth_stride, column_stride)
    else:
        (right, right_start), depth_stride, column_stride = weight, tile.width, node.operands[0].shape[-1]
        multiply, pack = Multiply(tile, stored, step == 1, prefetch=True, indirect=bool(tables)), None
    arguments: dict[str, Pointer | Length] = {"left": left, "row_stride": row_stride, "step": step, "right": right}
    arguments |= {"depth_stride": depth_stride, "column_stride": column_stride, "run": run, "segments": segment_count}
    arguments["run_block"] = even_blocks(run, depth_block, CHUNK)
    arguments["segment_block"] = even_blocks(segment_count, maximum(depth_block // maximum(run, 1), 1), 1)
    is_spread = row_stride == 1 and not lengths.at_most(step, _NARROWEST_STAGED)
    is_staged = view.is_even and (left.node.dtype in dtypes.HALVES or is_spread)
    multiply = replace(multiply, has_epilogue=True, in_tiles=is_staged and step != 1)
    return Product(multiply, pack, (left_start, right_start), tables, left.node.dtype, is_staged), arguments


def _is_read_in_place(node: Node, tile: Tile) -> bool:
    """Packing the right side pays if many tiles use the copy, if it comes from memory, or to widen or pad a panel."""
    right, (rows, columns) = node.operands[1], node.shape[-2:]
    # A panel that is one cache line wide falls into few sets of the cache, so a second tile would not find it there.
    tiles = _IN_PLACE_TILES if tile.width * tile.dtype.itemsize > CACHE_LINE else 1
    is_small = lengths.at_most(right.size * right.dtype.itemsize, _IN_PLACE_BYTES)
    is_ready = right.dtype == node.dtype and columns % tile.width == 0
    return is_small and is_ready and lengths.at_most(rows, tiles * tile.rows)


def _lower_integers(node: Node, tile: Tile) -> tuple[Product, dict[str, Pointer | Length]]:
    codes, _, *factors = node.operands
    pointers = {"codes": codes, "sums": factors[0], "scales": factors[-1]}
    arguments: dict[str, Pointer | Length] = {name: Pointer(without_reshapes(each)) for name, each in pointers.items()}
    arguments |= {"right": _packed_matrix(node), "column_stride": _row_bytes(node), "groups": factors[0].shape[1]}
    arguments |= {"panel_bytes": _row_bytes(node) * PANEL, "depth": codes.shape[1], "chunks": codes.shape[1] // CHUNK}
    return Product(IntegerMultiply(tile, node.attributes.format), None, (), (), codes.dtype), arguments


def _packed_matrix(node: Node) -> Pointer:
    return Pointer(without_reshapes(node.operands[1]))


def _row_bytes(node: Node) -> Length:
    return product(node.operands[1].shape[1:]) // PANEL
